"""``odf sql`` and ``tail``: a dataset's records."""

from __future__ import annotations

import argparse

from airflow_odf.cli.backend import add_backend_options, connect
from airflow_odf.cli.output import Subparsers, add_output_option, note, positive
from airflow_odf.errors import OdfError


def register(subparsers: Subparsers) -> None:
    sql = subparsers.add_parser(
        "sql",
        help="query datasets",
        description='Run a SELECT on DataFusion. Each dataset is a table of all its records: FROM "my.dataset".',
    )
    sql.add_argument("query", metavar="QUERY", help="names with dots, hyphens or an account go in double quotes")
    add_output_option(sql, "csv")
    sql.set_defaults(run=_sql)

    tail = subparsers.add_parser("tail", help="show a dataset's last records", description="Show the last records.")
    tail.add_argument("dataset", metavar="DATASET", help="name or account/name")
    tail.add_argument("-n", "--limit", type=positive, default=10, metavar="N", help="how many (default: 10)")
    add_output_option(tail, "csv")
    tail.set_defaults(run=_tail)

    for parser in (sql, tail):
        add_backend_options(parser)


def _sql(args: argparse.Namespace) -> None:
    from airflow_odf.cli.rows import print_rows
    from airflow_odf.datasets.reader import read_records
    from airflow_odf.tasks.sql.engine import Query, Table

    backend = connect(args)

    def find(name: str) -> Table:
        dataset = backend.dataset(name)
        state = dataset.state()
        if not state.has_schema:
            raise OdfError(f"{dataset.name} has no records or columns yet. Run the flow that writes it.")
        return Table(read_records(dataset, state).schema, lambda columns: read_records(dataset, state, columns=columns))

    query = Query(args.query, find)
    print_rows(args.output, query.schema, query.run())


def _tail(args: argparse.Namespace) -> None:
    from airflow_odf.cli.rows import print_rows
    from airflow_odf.datasets.reader import read_records

    dataset = connect(args).dataset(args.dataset)
    state = dataset.state()
    records = read_records(dataset, state, start=max(state.next_offset - args.limit, 0))
    print_rows(args.output, records.schema, records)
    if not state.next_offset:
        note(f"{dataset.name} has no records yet.")
