"""Open Data Fabric tasks and flows for Apache Airflow.

The names in ``__all__`` are the public Python API. Every subpackage is private and may change in any release.
"""

__version__ = "0.1.0"
