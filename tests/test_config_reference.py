"""The JSON Schema, the reference and the examples in the docs all agree with the program."""

import json
import re
import tomllib

import pytest
from jsonschema import Draft7Validator

from testbed import jobs
from testbed.host import CHECKOUT

PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").rglob("*.md"))]
EXAMPLES = [
    pytest.param(text, id=f"{page.relative_to(CHECKOUT)}-{number}")
    for page in PAGES
    for number, text in enumerate(re.findall(r"^```toml\n(.*?)^```", page.read_text(), re.M | re.S))
]
AZURE = "Endpoint=sb://127.0.0.1/;SharedAccessKeyName=a;SharedAccessKey=b"
#: `check` reaches no service.
CONNECTIONS = {
    "bus": {"type": "rabbitmq", "url": "amqp://127.0.0.1"},
    "db": {"type": "postgres", "url": "postgres://127.0.0.1/d"},
    "gcp": {"type": "pubsub", "project": "acme", "endpoint": "http://127.0.0.1:1"},
    "kafka": {"type": "kafka", "brokers": "127.0.0.1:1"},
    "hubs": {"type": "eventhubs", "connection_string": AZURE},
    "sb": {"type": "servicebus", "connection_string": AZURE},
    "aws": {"type": "sqs", "region": "r"},
    "s3": {"type": "store", "url": "s3://b", "options": {"skip_signature": "true"}},
}
CONNECTIONS["lake"] = {"type": "iceberg", "url": "http://127.0.0.1:1"}
CONNECTIONS["log"] = CONNECTIONS["kafka"]
CONNECTIONS["warehouse"] = CONNECTIONS["warehouse_dev"] = CONNECTIONS["db"]
PROJECT = {"group": "g", "name": "n", "environments": ["e"], "versions": {"v": "jobs"}}
#: For the examples that name a schema and leave its columns to the reader.
ORDER = {"ordered_at": "timestamp", "country": "string", "total": "decimal(18,2)"}
SCHEMAS = {"order": {"columns": [{"name": name, "type": kind} for name, kind in ORDER.items()]}}
PLAIN = {"from": "file:in", "to": ["file:out.jsonl"]}


@pytest.fixture
def schema(forebay):
    return json.loads(forebay.cli("config", "schema").stdout)


@pytest.fixture
def connections(schema):
    return {
        k: v for k, v in CONNECTIONS.items() if f"connection.{v['type']}" in schema["definitions"]
    }


def test_the_reference_is_current(forebay):
    reference = (CHECKOUT / "docs/config-reference.md").read_text()
    remedy = "run `forebay config reference > docs/config-reference.md`"
    assert forebay.cli("config", "reference").stdout == reference, remedy
    assert "|  |" not in reference, "a key has no doc comment"


def test_the_schema_refuses_what_the_program_does(schema):
    Draft7Validator.check_schema(schema)
    for wrong in [
        {"consumer": {}},
        {"consumers": {"c": {"from": "file:in"}}},
        {"consumers": {"c": PLAIN | {"mode": "rows"}}},
        {"consumers": {"c": PLAIN | {"from": {"env": "A", "file": "b"}}}},
        {"consumers": {"c": PLAIN | {"to": [{"address": "a:b", "batch": {"messages": 1}}]}}},
        {"connections": {"c": {"type": "kafka", "url": "x"}}},
        {"connections": {"c": {"type": "carrier-pigeon"}}},
    ]:
        assert not Draft7Validator(schema).is_valid(wrong), wrong


def test_the_keys_that_are_described_by_hand_are_those_that_are_read(
    editor, forebay, schema, connections
):
    """Each reader lists the keys that it knows when it meets one that is like none of them."""
    odd, definitions = {"0": 1}, schema["definitions"]

    def known(**tables):
        forebay.config(**{"connections": connections, "server": {}} | tables)
        error = forebay.cli("check", expect=2).stderr
        assert "unknown key `0`" in error
        return set(re.findall(r"`(\w+)`", error.split("help:")[1]))

    def of_consumer(keys):
        return known(consumers={"c": PLAIN | keys})

    editor.open()
    reply = editor.get("/connection-types")
    consumer = definitions["Consumer"]["properties"]
    assert known(**odd) == set(schema["properties"])
    assert of_consumer(odd) == set(consumer)
    assert of_consumer({"batch": odd}) == set(definitions["Batch"]["properties"])
    for key in ["dedup", "spool"]:
        assert of_consumer({key: odd}) == set(consumer[key]["properties"])
    assert known(trigger=odd) == set(definitions["Trigger"]["properties"])
    topic = {"from": "bus:q", "success": odd}
    assert known(trigger=topic) == set(definitions["ResultTopic"]["properties"])
    assert known(projects=[odd]) == set(definitions["Project"]["properties"])

    prefixes = {table["type"]: name for name, table in connections.items()}
    prefixes |= {kind: kind for kind in ["file", "changelog", "delta", "inbox", "http"]}
    for kind in (it for it in reply["types"] + reply["built_in"] if it["type"] in prefixes):
        name = {"http": "//127.0.0.1", "iceberg": "a.b"}.get(kind["type"], "name")
        entry = {"address": f"{prefixes[kind['type']]}:{name}"} | odd
        for side, keys in [("source", {"from": entry}), ("target", {"to": [entry]})]:
            described = {it["path"] for it in kind[f"{side}_options"] if "." not in it["path"]}
            assert not kind[side] or of_consumer(keys) == described, (kind["type"], side)


def runnable(value, key="", kind=""):
    """The example without what it needs of its reader's machine: files and variables."""
    if isinstance(value, list):
        return [runnable(item, key, kind) for item in value]
    if not isinstance(value, dict):
        return value
    if list(value) in (["env"], ["file"], ["secret"]):
        scheme = {"rabbitmq": "amqp", "solace": "amqp", "msmq": "http"}.get(kind, kind or "http")
        return {"url": f"{scheme}://127.0.0.1", "connection_string": AZURE}.get(key, f"a-{key}")
    needless = [k for k in value if k.endswith("_file") and key != "protobuf"] + ["pgp", "tls"]
    kept = {k: v for k, v in value.items() if k not in needless}
    return {k: runnable(v, k, value.get("type", kind)) for k, v in kept.items()}


@pytest.mark.parametrize("text", EXAMPLES)
def test_an_example_in_the_docs_is_valid(forebay, schema, connections, text):
    example = tomllib.loads(text)
    (forebay.dir / "jobs").mkdir()
    forebay.write("protos/shop/order.proto", 'syntax = "proto3"; package shop; message Order {}')
    if "components" in example:
        forebay.write("jobs/example.toml", text)
        variables = {"region": {"type": "text", "defaults": {"e": "eu"}}}
        example = {"projects": [PROJECT | {"variables": variables}]}
    elif not example.keys() & schema["properties"].keys():
        example = {"consumers": {"c": PLAIN | {"mode": "payload"} | example}}
    for job in re.findall(r'\bjob = "(.*?)"', text):
        jobs.write_job(forebay, job)
    # These leave their project to the example before them.
    if isinstance(example.get("projects"), dict) or (
        "projects" not in example and ("trigger" in example or "run_job" in text)
    ):
        example["projects"] = [jobs.PROJECT | example.get("projects", {})]
    Draft7Validator(schema).validate(example)
    example = runnable(example)
    own = connections | example.get("connections", {})
    forebay.config(**{"server": {}, "schemas": SCHEMAS} | example | {"connections": own})
    forebay.cli("check")


def test_the_code_in_the_connector_guide_is_that_of_its_tested_example():
    example = (CHECKOUT / "crates/forebay/src/bin/forebay/tests/lines.rs").read_text()
    guide = (CHECKOUT / "docs/adding-a-connector.md").read_text()
    excerpts = re.findall(r"^```rust\n(.*?)^```", guide, re.M | re.S)
    assert len(excerpts) == 4
    assert [excerpt for excerpt in excerpts if excerpt not in example] == []
