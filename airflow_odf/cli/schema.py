"""``odf schema``: a JSON Schema for editors."""

from __future__ import annotations

import argparse

from airflow_odf.cli.output import Subparsers, print_data


def register(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "schema",
        help="print a JSON Schema of manifests, for editors",
        description="Print a JSON Schema of manifests. Save it with `odf schema > .odf-schema.json`, and start a "
        "manifest with `# yaml-language-server: $schema=.odf-schema.json` for completion in most editors.",
    )
    parser.add_argument(
        "types", nargs="*", metavar="TYPE", type=_resource_type, help="a resource type, such as Flow (default: all)"
    )
    parser.set_defaults(run=_run)


def _resource_type(text: str) -> str:
    from airflow_odf.resources.schemas import resource_type

    try:
        return resource_type(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _run(args: argparse.Namespace) -> None:
    from airflow_odf.resources.json_schema import json_schema
    from airflow_odf.resources.schemas import RESOURCE_TYPES

    print_data("json", json_schema([name for name in RESOURCE_TYPES if name in args.types or not args.types]))
