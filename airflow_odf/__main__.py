"""``python -m airflow_odf`` is ``odf``."""

import sys

from airflow_odf.cli.main import main

sys.exit(main())
