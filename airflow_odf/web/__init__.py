"""The REST API and the pages inside Airflow's UI. Private to the package."""
