"""``odf push``: send records to a Source."""

from __future__ import annotations

import argparse
import sys
from datetime import datetime
from pathlib import Path

from airflow_odf.cli.backend import add_backend_options, connect
from airflow_odf.cli.output import Subparsers, add_output_option, print_data
from airflow_odf.plurals import count


def register(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "push",
        help="send records to a push Source",
        description="Add records to a Source's buffer. They are durable once this succeeds, and the next Ingest "
        "takes them.",
    )
    parser.add_argument("source", metavar="SOURCE", help="name or account/name of the Source")
    parser.add_argument("file", nargs="?", default="-", metavar="FILE", help="the records (default: standard input)")
    parser.add_argument("--content-type", metavar="TYPE", help="their format, if not the one that the Source reads")
    parser.add_argument(
        "--event-time", type=datetime.fromisoformat, metavar="TIME", help="RFC 3339 time for records that have none"
    )
    parser.add_argument("--idempotency-key", metavar="KEY", help="makes it safe to send the same records again")
    add_output_option(parser)
    add_backend_options(parser)
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    backend = connect(args)
    body = sys.stdin.buffer.read() if args.file == "-" else Path(args.file).read_bytes()
    receipt = backend.push(
        args.source,
        body,
        content_type=args.content_type,
        event_time=args.event_time,
        idempotency_key=args.idempotency_key,
    )
    if args.output != "table":
        print_data(args.output, receipt)
    elif receipt["duplicate"]:
        print(f"{args.source} had already accepted these {count(receipt['records'], 'record')}")
    else:
        dropped = f", and dropped {receipt['dropped']:,} older to make room" if receipt["dropped"] else ""
        print(f"{args.source} accepted {count(receipt['records'], 'record')}{dropped}")
