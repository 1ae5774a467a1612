"""Work order in, outcome out. No Airflow and no store. Private to the package."""
