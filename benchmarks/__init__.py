"""airflow-odf and its peers, side by side. Run ``python -m benchmarks --help``; docs/performance.md has the method."""
