"""The REST API on a real Airflow, with its controller and workers.

No User is declared here, since that would end single-team mode for the other tests on this Airflow.
"""

import re
from contextlib import closing, suppress
from html import unescape
from urllib.parse import urljoin, urlsplit

from airflow_odf.provider.client import Client
from airflow_odf.resources.loading import load_text
from airflow_odf.resources.schemas import RESOURCE_TYPES
from tests.support.accounts import Installation, as_text, flow, manifest, root, source
from tests.support.network import Reply, http_server


def apply(client, *manifests):
    client.apply(load_text(as_text(*manifests), "manifests.yaml"))


def test_pushed_rows_arrive_and_another_installation_pulls_them_with_a_token(airflow, unique, tmp_path):
    alice = Client(airflow.url, login="alice", password=airflow.password("alice"))
    on_push = [{"kind": "Source", "source": unique}]
    apply(
        alice,
        root(unique),
        source(unique),
        flow(unique, unique, {"kind": "Ingest", "source": unique}, triggers=on_push),
    )
    for _ in range(2):
        alice.push(unique, b"1\n2\n", idempotency_key="once")
    [binding] = alice.targets(unique)
    assert [run.outcome for run in airflow.flow_runs(binding["dagId"])] == ["Success"]
    assert alice.status()["controllerRunning"]

    with closing(Installation(tmp_path)) as replica:
        tokens = {user: airflow.token(user) for user in ("alice", "bob")}
        replica.apply(root("copy"), manifest("SecretSet", "tokens", secrets=tokens))

        def pull(user):
            auth = {"auth": {"kind": "Bearer", "token": f"SecretSet:tokens#{user}"}} if user else {}
            remote = {"url": alice.dataset(unique)["url"], **auth}
            return replica.run_task({"kind": "SyncFrom", "target": "copy", "source": remote}, "admin")

        assert [pull(user).error["kind"] for user in (None, "bob")] == ["AccessDenied", "RemoteNotFound"]
        assert pull("alice").kind == "Success"
        assert replica.numbers("copy") == [1, 2]


def pages(airflow, part):
    """The text of the first page, and of all that it leads to whose address has `part` or names no resource."""
    queue, texts = ["/odf/"], {}
    while queue and len(texts) < 80:
        if (path := queue.pop()) not in texts:
            texts[path] = airflow.request("GET", path).text
            links = (urljoin(path, unescape(link)) for link in re.findall(r'href="([^"#]+)"', texts[path]))
            queue += [
                link
                for link in links
                if link.startswith("/odf/") and (part in path + link or urlsplit(link).path.count("/") == 2)
            ]
    return texts


def test_planted_secrets_are_in_no_log_table_conf_xcom_page_or_reply(airflow, unique):
    # Each has a part that every encoding for a URL, JSON or HTML leaves alone, and that is what is looked for.
    marks = {origin: f"{origin}{unique[::-1]}planted" for origin in ("api", "folder", "connection", "webhook")}
    values = {origin: f"a/b+{mark}%d" for origin, mark in marks.items()}
    connection = {"connection_id": unique, "conn_type": "generic", "password": values["connection"]}
    airflow.api("/connections", "POST", json=connection)

    def answer(request):
        echo = f"{request.path} {request.headers['X-Folder']} {request.headers['X-Connection']}\n".encode()
        replies = {"/passing": Reply(body=b"1\n"), "/refused": Reply(403, echo), "/garbled": Reply(body=echo)}
        return replies.get(urlsplit(request.path).path, Reply())

    with http_server(answer) as server:
        admin = Client(airflow.url, airflow.token("admin"))
        from_folder = {"folder": values["folder"], "connection": {"connection": unique, "field": "password"}}
        airflow.write(f"{unique}.yaml", manifest("SecretSet", f"{unique}-folder", secrets=from_folder))
        airflow.wait(lambda: admin.search("SecretSet", name=f"{unique}-folder")["items"], "the folder to be applied")
        config = {"api": f"SecretSet:{unique}#api", **{key: f"SecretSet:{unique}-folder#{key}" for key in from_folder}}
        headers = [{"name": f"X-{key}", "value": f"${{{{ config.{key} }}}}"} for key in from_folder]
        apply(
            admin,
            manifest("SecretSet", unique, secrets={"api": values["api"]}),
            manifest("WebhookEndpoint", unique, url=f"{server.url}/hook", secret=values["webhook"]),
        )
        activations = {}
        for end in ("passing", "refused", "garbled"):
            name, url = f"{unique}-{end}", f"{server.url}/{end}?key=${{{{ config.api }}}}"
            tasks = {"kind": "Ingest", "source": name}, {"kind": "WebhookCall", "endpoint": unique}
            ingress = {"kind": "Url", "url": url, "headers": headers}
            apply(admin, root(name), source(name, ingress, config=config), flow(name, name, *tasks))
            [activations[end]] = admin.trigger(name)
        outcomes = [airflow.flow_runs(activation["dagId"])[0].outcome for activation in activations.values()]
    assert outcomes == ["Success", "Failed", "Failed"]
    sent = "".join(f"{request.path} {request.headers}" for request in server.requests)
    assert [origin for origin, mark in marks.items() if mark in sent] == ["api", "folder", "connection"]
    assert "signature: " in sent.lower()

    seen = pages(airflow, unique)
    assert any(unique in path for path in seen)
    broken = as_text(manifest("SecretSet", unique, secrets={"api": {"value": values["api"], "variable": "v"}}))
    seen["refusal"] = airflow.request("POST", "/odf/api/v1/apply", data=broken).text
    seen["connections"] = airflow.api("/connections", params={"limit": 100})
    for type_ in RESOURCE_TYPES:
        seen[type_] = admin.search(type_, deleted=True, limit=1000)
    for end, activation in activations.items():
        [run] = airflow.wait_for_runs(activation["dagId"])
        reports = [airflow.xcom(run, task) for task in airflow.task_states(run)]
        assert run["conf"]["tasks"]
        assert any(reports)
        seen[end] = run, reports, admin.why(f"{unique}-{end}"), admin.activation(activation["id"])
    # Logs, both databases with their journals, rendered DAG files and datasets: all but the manifests.
    for path in airflow.home.rglob("*"):
        if not path.is_relative_to(airflow.dags_folder):
            with suppress(FileNotFoundError, IsADirectoryError):
                seen[path] = path.read_bytes().decode("latin-1")
    assert unique in seen[airflow.home / "logs" / "api-server.log"]
    assert {airflow.home / "airflow.db", airflow.home / "odf" / "store.db"} <= seen.keys()
    assert [
        (place, origin) for place, text in seen.items() for origin, mark in marks.items() if mark in str(text)
    ] == []
