"""What the commands that work on manifest files share. None of them needs Airflow."""

from __future__ import annotations

import argparse
import os
from collections.abc import Mapping
from pathlib import Path

from airflow_odf.errors import OdfError


def add_account_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--default-account",
        metavar="NAME",
        default=os.environ.get("AIRFLOW__ODF__DEFAULT_ACCOUNT") or "node",
        help="the account of manifests that name none (default: $AIRFLOW__ODF__DEFAULT_ACCOUNT, or node)",
    )


def write_new_files(files: Mapping[Path, str]) -> None:
    """Write all of the files or, if one exists or cannot be written, none."""
    if taken := [str(path) for path in files if os.path.lexists(path)]:
        raise OdfError(
            f"nothing was written, because that would overwrite {', '.join(taken)}; choose another folder",
            kind="FileExists",
        )
    written = []
    try:
        for path, text in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("x", encoding="utf-8") as file:
                written.append(path)
                file.write(text)
    except OSError as error:
        for path in written:
            path.unlink()
        raise OdfError(
            f"nothing was written, because {error.filename or path} cannot be: {error.strerror}", kind="FileUnwritable"
        ) from None
