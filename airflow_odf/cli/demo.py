"""``odf demo``: a local Airflow that runs the example."""

from __future__ import annotations

import argparse
import fcntl
import shlex
import shutil
import signal
import sys
import time
from pathlib import Path

from airflow_odf.cli.output import Subparsers, note
from airflow_odf.errors import OdfError

_MARKER = ".odf-demo"
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def register(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "demo",
        help="start a local Airflow with the example",
        description="Start a private Airflow on 127.0.0.1 with the example pipeline, until Ctrl-C. "
        "It keeps everything in its own home folder and uses none of your Airflow settings.",
    )
    parser.add_argument("--home", type=Path, default=Path("odf-demo"), help="its home folder (default: ./odf-demo)")
    parser.add_argument("--port", type=int, help="its port (default: the first free one from 8080)")
    parser.set_defaults(run=_run)


def example_folder() -> Path:
    """The example DAGs and manifests: in the package when it was installed from a wheel, else in the checkout."""
    package = Path(__file__).parents[1]
    return package / "example" if (package / "example").is_dir() else package.parent / "dags"


def _run(args: argparse.Namespace) -> None:
    from airflow_odf.cli.local_airflow import LocalAirflow, first_free_port

    airflow = LocalAirflow(args.home, args.port or first_free_port(8080))
    home = airflow.home
    if home.exists() and any(home.iterdir()) and not (home / _MARKER).exists():
        raise OdfError(f"{home} holds other files, and the demo would overwrite some. Name a new folder with --home.")
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (home / _MARKER).open("w") as marker:
        try:
            fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OdfError(f"A demo is already running in {home}. Stop it, or name another --home.") from None
        if not (home / "dags").exists():
            shutil.copytree(example_folder(), home / "dags", ignore=shutil.ignore_patterns("__pycache__"))
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.default_int_handler)
        try:
            note(f"Starting Airflow in {home}. This takes about half a minute.")
            airflow.start()
            print(_welcome(airflow.url, airflow.passwords["admin"], home), flush=True)
            while True:
                airflow.check()
                time.sleep(1)
        except KeyboardInterrupt:
            pass
        finally:
            # `make` passes on the Ctrl-C that the terminal has already sent.
            for number in _STOP_SIGNALS:
                signal.signal(number, signal.SIG_IGN)
            airflow.stop()
    note("\nStopped. The same command starts it again where it left off.")


def _welcome(url: str, password: str, home: Path) -> str:
    odf = "odf" if shutil.which("odf") else shlex.quote(str(Path(sys.executable).with_name("odf")))
    return f"""
Airflow is ready.

  URL:        {url}
  Username:   admin
  Password:   {password}

  Manifests:  {home / "dags" / "odf"}  (edits apply within seconds)
  Logs:       {home / "logs"}

In another terminal:

  export AIRFLOW_HOME={shlex.quote(str(home))}
  {odf} get flows
  {odf} sql 'select * from "fridge.excursions"'

Press Ctrl-C to stop."""
