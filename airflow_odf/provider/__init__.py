"""Everything that knows Airflow: bundle, DAG factory, operators, listeners. Private to the package."""
