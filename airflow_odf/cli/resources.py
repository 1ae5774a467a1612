"""``odf apply``, ``get`` and ``delete``."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from airflow_odf.cli.backend import add_backend_options, connect
from airflow_odf.cli.output import Subparsers, add_output_option, note, positive, print_data, print_output, print_table

_PAGE = 500


def register(subparsers: Subparsers) -> None:
    apply = subparsers.add_parser(
        "apply",
        help="create or update resources",
        description="Apply manifests, all or none. The manifest folder needs no command: Airflow applies it.",
    )
    apply.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="a manifest file, or a folder of them")
    apply.add_argument("--dry-run", action="store_true", help="say what would change, and change nothing")
    apply.set_defaults(run=_apply)

    get = subparsers.add_parser(
        "get",
        help="show resources",
        description="Show one resource, or list those of a type. Runs and tasks are listed newest first.",
    )
    get.add_argument("type", type=_resource_type, metavar="TYPE", help="such as flows, flowruns, tasks or datasets")
    get.add_argument("name", nargs="?", metavar="NAME", help="name, account/name, id or DID; or a pattern with %%")
    get.add_argument("--account", help="list only this account's resources")
    get.add_argument(
        "-l",
        "--label",
        action="append",
        type=_label,
        default=[],
        metavar="KEY=VALUE",
        help="list only those with this label",
    )
    get.add_argument(
        "--deleted", action="store_true", help="include deleted resources, such as finished runs and tasks"
    )
    get.add_argument("--limit", type=positive, metavar="N", help="list at most this many")
    get.set_defaults(run=_get)

    delete = subparsers.add_parser(
        "delete",
        help="delete a resource, or cancel a run",
        description="Delete a resource and what it owns, never its data. An unfinished run or task is cancelled.",
    )
    delete.add_argument("type", type=_resource_type, metavar="TYPE", help="such as flow, flowrun, task or dataset")
    delete.add_argument("name", metavar="NAME", help="name, account/name, id or DID")
    delete.set_defaults(run=_delete)

    for parser in (apply, get, delete):
        add_output_option(parser)
        add_backend_options(parser)


def _apply(args: argparse.Namespace) -> None:
    from airflow_odf.cli.listing import label

    results = connect(args).apply(args.paths, dry_run=args.dry_run)
    rows = ((result["type"], label(result), result["result"]) for result in results)
    print_output(args.output, results, ("TYPE", "NAME", "RESULT"), rows)
    if args.dry_run:
        note("This was a dry run: nothing changed.")


def _get(args: argparse.Namespace) -> None:
    from airflow_odf.cli.listing import table

    caller = connect(args).caller
    single = args.name and "%" not in args.name

    def pages() -> Iterator[dict[str, Any]]:
        filters = {"account": args.account, "name": args.name, "labels": dict(args.label), "deleted": args.deleted}
        after = None
        while True:
            page = caller.search(args.type, limit=min(args.limit or _PAGE, _PAGE), after=after, **filters)
            yield from page["items"]
            if (after := page.get("next")) is None:
                return

    if single:
        name = f"{args.account}/{args.name}" if args.account and "/" not in args.name else args.name
        documents = [caller.get(args.type, name, deleted=args.deleted)]
    else:
        documents = list(islice(pages(), args.limit))
    if args.output != "table":
        print_data(args.output, documents[0] if single else documents)
    elif documents:
        print_table(*table(args.type, documents))
    else:
        finished = args.type in ("FlowRun", "Task") and not args.deleted
        note(f"No {args.type} found." + " Add --deleted to see finished ones." * finished)


def _delete(args: argparse.Namespace) -> None:
    from airflow_odf.cli.listing import label

    document = connect(args).caller.delete(args.type, args.name)
    row = (args.type, label(document["headers"]), document["status"]["phase"])
    print_output(args.output, document, ("TYPE", "NAME", "PHASE"), [row])


def _resource_type(text: str) -> str:
    from airflow_odf.resources.faults import suggest
    from airflow_odf.resources.manifest import SPEC_TYPES

    word = text.lower().replace("-", "")
    for name in SPEC_TYPES:
        if word in (name.lower(), f"{name.lower()}s", f"{name.lower().removesuffix('y')}ies"):
            return name
    raise argparse.ArgumentTypeError(f"{text!r} is not a type of resource; {suggest(text, SPEC_TYPES)}")


def _label(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    try:
        return key, json.loads(value)
    except ValueError:
        return key, value
