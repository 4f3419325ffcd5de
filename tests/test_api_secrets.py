"""No reply of any route holds a secret, with a failing consumer on every type of connection."""

import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from testbed.api import Api, bearer
from testbed.host import LOOPBACK
from testbed.waiting import wait_until

MARK = "hunter2"
ENV = {"env": "WORD"}
JOB = """
name = "J"

[[components]]
name = "Start"
type = "start"
next = ["Say", "Call", "Query"]

[[components]]
name = "Say"
type = "command"
run = ["sh", "-c", 'echo "said $WORD $FOREBAY_VAR_word"']
env = { WORD = { env = "WORD" } }

[[components]]
name = "Call"
type = "http"
url = "http://HERE/?key=hunter2"
headers = { X-Key = "hunter2" }

[[components]]
name = "Query"
type = "sql"
connection = "postgres"
sql = "SELECT 1"
"""


@pytest.fixture
def here():
    """A port of our own that refuses every connection."""
    with socket.socket() as held:
        held.bind((LOOPBACK, 0))
        yield f"{LOOPBACK}:{held.getsockname()[1]}"


def connections(here, kinds):
    azure = f"Endpoint=sb://{here}/;SharedAccessKeyName=n;SharedAccessKey={MARK}"
    aws = {"endpoint": f"http://{here}", "access_key_id": "id", "secret_access_key": MARK}
    sasl = {"mechanism": "PLAIN", "username": "u", "password": MARK}
    tables = {
        "amqp": {"url": f"amqp://u:{MARK}@{here}"},
        "eventhubs": {"connection_string": azure},
        "iceberg": {
            "url": f"http://{here}",
            "auth": {"type": "token", "token": MARK},
            "options": aws,
        },
        "kafka": {"brokers": here, "sasl": sasl, "options": {"ssl.key.password": MARK}},
        "msmq": {"url": f"http://{here}"},
        "postgres": {"url": f"postgres://u:{MARK}@{here}/d"},
        "pubsub": {"project": "p", "endpoint": f"http://{here}"},
        "rabbitmq": {"url": f"amqp://u:{MARK}@{here}"},
        "servicebus": {"connection_string": azure},
        "solace": {"url": {"file": "url.txt"}},
        "spark": {"master": f"spark://{here}", "submit": "./absent", "conf": {"spark.key": MARK}},
        "sqs": aws | {"region": "eu-west-1"},
        "store": {"url": "s3://b", "options": aws | {"session_token": ENV, "allow_http": "true"}},
    }
    assert set(kinds) <= set(tables), "add the new type of connection here"
    return {kind: {"type": kind} | tables[kind] for kind in kinds}


def offered_kinds(api):
    api.configure()
    running = api.start()
    kinds = [offer["type"] for offer in api.get("/connection-types")["types"]]
    running.stop()
    return kinds


def configure(api, here):
    api.forebay.env["WORD"] = MARK
    api.forebay.write("url.txt", f"amqp://u:{MARK}@{here}")
    api.forebay.write("jobs/j.toml", JOB.replace("HERE", here))
    api.forebay.write("in/a.jsonl", '{"n": 1}\n{\n')
    kinds = connections(here, offered_kinds(api))
    names = {"msmq": "private$/q", "iceberg": "a.out"}
    targets = {kind: f"{kind}:{names.get(kind, 'out')}" for kind in kinds}
    targets["spark"] = {"address": "spark:lane", "token": MARK}
    targets["http"] = {"address": f"http://{here}/?key={MARK}", "request_headers": {"X-Key": MARK}}
    targets["lake"] = "changelog:lake"
    base = {"from": "file:in", "mode": "payload", "batch": {"ttl": 0}}
    consumers = {name: base | {"to": [target]} for name, target in targets.items()}
    kinds["engine"] = kinds.pop("spark")
    consumers["inbox"] = {"from": {"address": "inbox:a", "token": MARK}, "to": ["file:a.jsonl"]}
    project = {"group": "G", "name": "P", "environments": ["e"], "versions": {"v": "jobs"}}
    api.token = f"{MARK}-server"
    api.configure(
        {"token": api.token, "metrics_token": f"{MARK}-metrics"},
        connections=kinds,
        consumers=consumers,
        trigger={"from": {"address": "inbox:jobs", "token": MARK}, "failure": {"to": "rabbitmq:f"}},
        projects=[project | {"variables": {"word": {"type": "text", "defaults": {"e": ENV}}}}],
    )
    return kinds, consumers


def test_no_reply_holds_a_secret(forebay, here):
    api = Api(forebay)
    kinds, consumers = configure(api, here)
    running = api.start()
    run = {"group": "G", "project": "P", "version": "v", "environment": "e", "job": "J"}
    run_id = api.post("/runs", run)["run_id"]
    wait_until(lambda: api.get(f"/runs/{run_id}")["ended_at"])
    assert "said" in json.dumps(api.get(f"/runs/{run_id}"))
    forebay.wait_for("lake", dead_letters=1)
    for name in ["amqp", "http", "postgres", "rabbitmq"]:
        wait_until(
            lambda name=name: api.get("/overview", consumer=name)["consumers"][0]["last_error"]
        )

    calls = {
        ("GET", re.sub(r"\{\w+\}", name, path.replace("{id}", some_id)), None)
        for method, path in api.operations()
        for name in [*consumers, "engine", "_trigger"]
        for some_id in ["0", run_id]
        if method == "GET"
    }
    calls |= {("POST", "/api/v1/connection-test", json.dumps({"name": name})) for name in kinds}
    calls.add(("POST", "/api/v1/trigger/test", "{}"))
    headers = bearer(api.token) | {"Content-Type": "application/json"}

    def ask(call):
        reply = api.send(call[0], call[1], headers, call[2])
        assert MARK not in f"{reply.headers}{reply.text}", call
        return call[1], reply.status

    with ThreadPoolExecutor(16) as pool:
        statuses = dict(pool.map(ask, calls))
    for path in [
        "/connections/kafka",
        "/consumers/lake/dead-letters/0",
        "/connection-test",
        "/jobs",
    ]:
        assert statuses[f"/api/v1{path}"] == 200, path

    # An error about the config quotes its line.
    config = forebay.dir / "forebay.toml"
    config.write_text(config.read_text() + f'\n[connections.bad]\npasword = "{MARK}\n')
    for call in [("GET", "/api/v1/config", None), ("POST", "/api/v1/consumers/lake/start", None)]:
        ask(call)
    assert "not valid TOML" in api.get("/jobs", 400)["error"]
    assert MARK not in running.log
