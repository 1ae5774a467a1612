"""The commands that need a store, end to end and without a running Airflow."""

import csv
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from airflow_odf.resources.schemas import schema_url
from tests.support import ROOT, corpus
from tests.support.authoring import derivative_of, flow_of, root_of, source_of, text_of, wire

TRANSFORM = {"kind": "Transform"}


def outcomes(run):
    return [task["outcome"]["kind"] for task in run["status"]["conditions"][schema_url("FlowRunStatus")]["tasks"]]


def example_readings():
    files = sorted((ROOT / "dags" / "odf" / "data").glob("*.csv"))
    return [row for file in files for row in csv.DictReader(file.read_text().splitlines())]


def test_run_takes_the_example_from_files_to_a_verified_derivative(odf):
    assert [outcomes(run) for run in odf.run("ingest-readings")] == [["Success"]]
    assert [outcomes(run) for run in odf.run("find-excursions")] == [["Success"]]
    assert [outcomes(run)[0] for run in odf.run("audit")] == ["Success", "Success"]
    assert [outcomes(run) for run in odf.run("ingest-readings")] == [["NoOp"]]

    expected = [(r["fridge"], float(r["celsius"])) for r in example_readings() if not 2 <= float(r["celsius"]) <= 8]
    rows = odf.json("sql", 'select fridge, celsius from "fridge.excursions" order by "offset"')
    assert expected
    assert [(row["fridge"], row["celsius"]) for row in rows] == expected
    assert odf.json("verify", "fridge.readings")["numRecords"] == len(example_readings())

    assert odf.json("get", "flowruns") == []
    assert [run["status"]["phase"] for run in odf.json("get", "flowruns", "--deleted")] == ["Deleted"] * 5
    seed = odf.json("log", "fridge.readings")[-1]["event"]
    assert odf.json("get", "dataset", "fridge.readings")["spec"]["did"] == seed["datasetId"]


def test_run_in_a_fresh_home_keeps_stdout_for_its_data(tmp_path):
    command = [Path(sys.executable).with_name("odf"), "run", ROOT / "dags" / "odf", "ingest-readings", "-o", "json"]
    done = subprocess.run(command, env={**os.environ, "AIRFLOW_HOME": str(tmp_path)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [outcomes(run) for run in json.loads(done.stdout)] == [["Success"]]
    assert "fridge.readings" in done.stderr


def test_run_brings_a_chain_of_derivatives_up_to_date_in_one_pass(odf):
    steps = [("z", "fridge.readings"), ("m", "z"), ("a", "m")]
    datasets = [derivative_of(name, f'select event_time, celsius from "{of}"', of) for name, of in steps]
    everything = flow_of(TRANSFORM, name="all", target={"type": "Dataset", "labels": {"kind": "Derivative"}})
    (odf.folder / "more.yaml").write_text(text_of(*datasets, everything))
    odf.run("ingest-readings")
    odf.run("all")
    assert odf.json("sql", "select count(*) as n from a") == [{"n": len(example_readings())}]


def test_run_exits_with_1_on_a_failed_task_and_says_why(odf):
    (odf.folder / "data" / "readings-2026-03-04.csv").write_text("event_time,fridge,celsius\nsoon,a,1\n")
    [run] = odf.run("ingest-readings", code=1)
    assert outcomes(run) == ["Failed"]
    assert "soon" in odf.err
    assert "soon" in odf("get", "tasks", "--deleted")


def test_run_ignores_an_unrelated_broken_file_but_not_a_broken_manifest_that_it_needs(odf):
    (odf.folder / "other.yaml").write_text("a: [")
    odf.run("ingest-readings")
    assert "other.yaml:" in odf.err

    readings = odf.folder / "readings.yaml"
    readings.write_text(readings.read_text().replace("primaryKey", "primaryKy"))
    odf("run", odf.folder, "ingest-readings", code=1)
    assert "Source:fridge.loggers is needed" in odf.err


def test_run_resolves_inline_secrets_and_keeps_them_out_of_everything(odf):
    (odf.folder / "s3cr3t-name.csv").write_text("n\n1\n")
    source = source_of(
        config={"name": "SecretSet:keys#name"},
        ingress={"kind": "Url", "url": "file://${{ config.name }}.csv"},
        read={"kind": "Csv", "header": True},
    )
    keys = wire("SecretSet", "keys", {"secrets": {"name": "s3cr3t-name"}})
    (odf.folder / "more.yaml").write_text(
        text_of(keys, source, root_of(), flow_of({"kind": "Ingest", "source": "feed"}))
    )
    odf.run("nightly")
    shown = odf.out + odf.err + odf("get", "secretsets", "-o", "yaml") + odf("get", "tasks", "--deleted", "-o", "yaml")
    assert odf.json("sql", "select n from orders") == [{"n": "1"}]
    assert "s3cr3t" not in shown
    assert not any(b"s3cr3t" in file.read_bytes() for file in odf.home.glob("store.db*"))


def test_apply_is_all_or_nothing_and_what_get_prints_applies_unchanged(odf):
    file = odf.home / "batch.yaml"
    file.write_text(text_of(root_of(), wire("Policy", "p", {"kind": "Cedar", "body": "permit();"})))
    odf("apply", file, code=1)
    assert "batch.yaml:" in odf.err
    assert "Cedar" in odf.err

    file.write_text(text_of(root_of(), source_of(), flow_of({"kind": "Ingest", "source": "feed"})))
    assert [item["result"] for item in odf.json("apply", file, "--dry-run")] == ["created"] * 3
    assert odf.json("get", "datasets") == []
    odf("apply", file)
    assert [item["result"] for item in odf.json("apply", file)] == ["unchanged"] * 3

    file.write_text(odf("get", "datasets", "-o", "yaml"))
    assert [item["result"] for item in odf.json("apply", file)] == ["unchanged"]


def test_get_filters_and_pages(odf):
    file = odf.home / "many.yaml"
    file.write_text(text_of(*(root_of(f"d{n:03}", labels={"even": n % 2 == 0}) for n in range(520))))
    odf("apply", file)

    def names(*arguments):
        return [item["headers"]["name"] for item in odf.json("get", "datasets", *arguments)]

    assert names() == [f"d{n:03}" for n in range(520)]
    assert names("d51%", "-l", "even=true") == ["d510", "d512", "d514", "d516", "d518"]
    assert names("--limit", 2) == ["d000", "d001"]
    odf("get", "dataset", "d5199", code=1)
    assert "Did you mean `d519`?" in odf.err
    odf("get", "flws", code=2)
    assert "Flow" in odf.err


def test_trigger_pause_resume_why_and_delete(odf):
    odf("apply", odf.folder)
    [activation] = odf.json("trigger", "audit", "--target", "fridge.readings")
    assert "no controller is running" in odf.err
    assert activation["flowRun"]["name"] in odf("why", "audit")

    assert [binding["status"] for binding in odf.json("pause", "audit")] == ["Paused", "Paused"]
    assert "odf resume audit --target fridge.excursions" in odf("why", "audit")
    odf("trigger", "audit", code=1)
    assert [binding["status"] for binding in odf.json("resume", "audit")] == ["Active", "Active"]

    assert outcomes(odf.json("delete", "flowrun", activation["flowRun"]["name"])) == ["Cancelled"]
    odf("delete", "flow", "audit")
    assert "audit" not in odf("get", "flows")
    assert yaml.safe_load(odf("get", "flow", "audit", "--deleted", "-o", "yaml"))["status"]["phase"] == "Deleted"


def test_pushed_records_land_once(odf, monkeypatch):
    source = source_of(ingress={"kind": "RestEndpoint"}, read={"kind": "NdJson"})
    (odf.folder / "more.yaml").write_text(text_of(source, root_of(), flow_of({"kind": "Ingest", "source": "feed"})))
    assert outcomes(odf.run("nightly")[0]) == ["NoOp"]
    (odf.home / "a.ndjson").write_text('{"n": 1}\n{"n": 2}\n')
    assert "accepted 2 records" in odf("push", "feed", odf.home / "a.ndjson", "--idempotency-key", "k")
    assert "already" in odf("push", "feed", odf.home / "a.ndjson", "--idempotency-key", "k")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b'{"n": 3}\n')))
    odf("push", "feed")
    odf.run("nightly")
    odf.run("nightly")
    assert [row["n"] for row in odf.json("tail", "orders")] == [1, 2, 3]
    odf("push", "fridge.loggers", odf.home / "a.ndjson", code=1)
    assert "is polled" in odf.err


def test_sql_prints_every_type_without_loss(odf):
    query = """select cast(1.50 as decimal(30, 2)) as d, timestamp '2026-01-02T03:04:05.000000006' as t,
        date '2026-01-02' as day, cast('NaN' as double) as f, [1, null] as l, 'a,"b"' as s, true as b, null as x"""
    expected = {"d": "1.50", "t": "2026-01-02T03:04:05.000000006", "day": "2026-01-02", "f": "nan"}
    assert odf.json("sql", query) == [expected | {"l": [1, None], "s": 'a,"b"', "b": True, "x": None}]
    [row] = csv.DictReader(io.StringIO(odf("sql", query, "-o", "csv")))
    assert row == expected | {"l": "[1, null]", "s": 'a,"b"', "b": "true", "x": ""}
    assert odf.json("sql", "select 1 where false") == []


def test_sql_cannot_write(odf):
    odf("sql", f"copy (select 1) to '{odf.home}/out.csv'", code=1)
    assert not (odf.home / "out.csv").exists()


def test_verify_names_a_damaged_file(odf):
    odf.run("ingest-readings")
    folder = odf.home / "datasets" / "node" / "fridge.readings"
    assert "is intact" in odf("verify", folder)
    damaged = next((folder / "data").iterdir())
    content = bytearray(damaged.read_bytes())
    content[40] ^= 1
    damaged.unlink()
    damaged.write_bytes(content)
    for name in ("fridge.readings", folder, folder.as_uri()):
        odf("verify", name, code=1)
        assert damaged.name in odf.err


@pytest.mark.parametrize(("name", "blocks", "records"), [("gps", 3, 0), ("vessels.gps", 6, 4646)])
def test_verify_and_log_read_what_kamu_wrote(odf, name, blocks, records):
    folder = corpus("kamu-datasets", name)
    verified = odf.json("verify", folder)
    assert (verified["numBlocks"], verified["numRecords"]) == (blocks, records)
    assert [block["sequenceNumber"] for block in odf.json("log", folder)] == list(reversed(range(blocks)))
    assert "Seed" in odf("log", folder)


def test_sql_reads_all_records_or_the_current_state(odf):
    source = source_of(
        ingress={"kind": "FilesGlob", "path": "stock-*.csv"},
        read={"kind": "Csv", "header": True},
        merge={"kind": "Snapshot", "primaryKey": ["item"]},
    )
    (odf.folder / "more.yaml").write_text(text_of(source, root_of(), flow_of({"kind": "Ingest", "source": "feed"})))
    (odf.folder / "stock-1.csv").write_text("item,state\na,new\nb,new\n")
    (odf.folder / "stock-2.csv").write_text("item,state\na,new\nb,sold\n")
    odf.run("nightly")
    assert [row["op"] for row in odf.json("sql", "select op from orders")] == [0, 0, 2, 3]
    current = odf.json("sql", "select item, state from orders order by item", "--state")
    assert current == [{"item": "a", "state": "new"}, {"item": "b", "state": "sold"}]
