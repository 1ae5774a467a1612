"""The pages that Airflow's UI shows in frames. They only read: their buttons call the REST API."""
