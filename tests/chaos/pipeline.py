"""What runs during the chaos: pushed records, an incremental copy of them, and a recomputed total."""

from tests.provider.manifests import dataset, derivative, flow, source, task

SOURCE, RECORDS, COPIES, TOTALS = "chaos.door", "chaos.records", "chaos.copies", "chaos.totals"
DATASETS = (RECORDS, COPIES, TOTALS)
DAG_IDS = (f"odf.ingest__{RECORDS}", f"odf.derive__{COPIES}")


def manifests():
    totals = derivative(TOTALS, COPIES, "select max(event_time) as event_time, sum(n) as n from input")
    totals["spec"]["metadata"][0]["transform"]["engine"] = "datafusion-recompute"
    # Never out of attempts, so a flow stops only if a fault was taken for a failure that no retry can mend.
    retries = {"maxAttempts": 1000, "minDelay": "1s"}
    pushed, updated = {"kind": "Source", "source": SOURCE}, {"kind": "InputsUpdated"}
    transforms = task("Transform", "copy"), task("Transform", "total", target=f"Dataset:{TOTALS}")
    return [
        source(SOURCE, {"kind": "RestEndpoint"}),
        dataset(RECORDS),
        derivative(COPIES, RECORDS),
        totals,
        flow("ingest", RECORDS, task("Ingest", source=SOURCE), triggers=[pushed], retryPolicy=retries),
        flow("derive", COPIES, *transforms, triggers=[updated], retryPolicy=retries),
        flow("check", "chaos.%", task("Verify", replayTransform=True)),
    ]


def flow_runs(cluster):
    with cluster.node.store.read() as tx:
        return [run for dag_id in DAG_IDS for run in tx.runs.recent(dag_id=dag_id, limit=None)]


def check_not_stopped(cluster):
    with cluster.node.store.read() as tx:
        stops = [binding.stop.reason for binding in tx.bindings.many(DAG_IDS) if binding.stop]
    assert not stops, f"a flow stopped {stops}"
