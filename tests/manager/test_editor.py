"""Each part of the editor, through to the rows in a real target."""

import hmac
import json

import pytest
from playwright.sync_api import expect

from testbed.brokers.base import Message
from testbed.host import unique
from testbed.issuer import SECRET
from testbed.jobs import PROJECT, lines, write_job
from testbed.mirror import new_database
from testbed.tables import Table
from testbed.waiting import wait_until

from .scenes import begin_consumer


def create(manager, delivered):
    assert manager.barriers() == []
    manager.press("Create and start")
    manager.expect_heading("in.jsonl")
    manager.forebay.wait_for("in.jsonl", delivered=delivered, dead_letters=0)


def test_csv_in_an_old_encoding(manager, rabbitmq):
    queue = rabbitmq.create()
    rabbitmq.publish(queue, ["city|n\nKöln|1\nNone|-\n".encode("cp1252")])
    begin_consumer(manager, connections={"bus": rabbitmq.connection()})
    manager.field("Source connection").select_option("bus")
    manager.field("Source queue").fill(queue.name)
    manager.field("Consumer name").fill("in.jsonl")
    manager.field("Format").select_option("csv")
    manager.unfold("Format options")
    manager.field("Delimiter").select_option(label="Bar")
    manager.field("What stands for null").fill("None, -")
    manager.field("Encoding").fill("windows-1252")
    create(manager, 1)
    assert manager.forebay.rows("files/lake", "city") == [{"city": "Köln"}, {"city": None}]


def test_protobuf_by_its_file(manager, rabbitmq):
    queue = rabbitmq.create()
    rabbitmq.publish(queue, [b"\x08\x07\x12\x02ok"])
    proto = 'syntax = "proto3"; message Order { int64 id = 1; string note = 2; }'
    manager.forebay.write("files/order.proto", proto)
    begin_consumer(manager, connections={"bus": rabbitmq.connection()})
    manager.field("Source connection").select_option("bus")
    manager.field("Source queue").fill(queue.name)
    manager.field("Consumer name").fill("in.jsonl")
    manager.field("Format").select_option("protobuf")
    manager.field("Schema file").fill("files/order.proto")
    create(manager, 1)
    assert manager.forebay.rows("files/lake", "id, note") == [{"id": 7, "note": "ok"}]


def test_one_envelope_within_another(manager):
    event = {"specversion": "1.0", "id": "1", "source": "s", "type": "t", "data": {"n": 5}}
    begin_consumer(
        manager, [{"Type": "Notification", "TopicArn": "a", "Message": json.dumps(event)}]
    )
    manager.field("Envelope").select_option("sns")
    manager.field("Envelope 2, within that").select_option("cloudevents")
    manager.press("Peek at the source")
    expect(manager.cells("Preview rows").first).to_have_text("5")
    create(manager, 1)
    assert manager.forebay.rows("files/lake", "n") == [{"n": 5}]


def test_each_target_has_its_own_filter_masks_columns_and_routes(manager):
    people = [("sale", "ann@example.com", 2), ("sale", "bob@example.com", 0), ("login", "c", 1)]
    begin_consumer(manager, [{"type": a, "email": b, "qty": c} for a, b, c in people])
    manager.press("Peek at the source")
    manager.sees("3 rows")
    manager.unfold("Filter, mask and select")
    manager.field("Only rows where").fill("type = 'sale' and qty > 0")
    manager.press("Add mask")
    manager.field("Masks: name").fill("email")
    manager.field("Masks: value").fill("hash")
    manager.field("Key of the hashes").fill("a key that is long enough for it")
    manager.field("Columns to give").fill("email,\ncoalesce(qty, 0) * 2 as twice")
    hashed = hmac.new(b"a key that is long enough for it", b"ann@example.com", "sha256").hexdigest()
    expect(manager.cells("Preview rows")).to_have_text([hashed, "4", "null"])
    manager.sees("2 messages filtered")

    manager.press("Add target")
    manager.field("Target 2 connection").select_option("changelog")
    manager.field("Target 2 folder").fill("files/all/{type}")
    expect(manager.cells("Preview rows")).to_contain_text(["files/all/login", "files/all/sale"])
    create(manager, 3)
    manager.forebay.wait_for("in.jsonl", 1, delivered=3)
    assert manager.forebay.rows("files/lake", "email, twice") == [{"email": hashed, "twice": 4}]
    assert manager.forebay.rows("files/all/sale", "qty") == [{"qty": 2}, {"qty": 0}]
    assert "long enough" not in str(manager.saved())


def test_a_targets_first_mask_keeps_those_of_the_consumer(manager):
    manager.forebay.write("files/in.jsonl", '{"ssn": "1", "email": "e", "n": 1}\n')
    consumer = {"from": "file:files/in.jsonl", "mode": "payload", "mask": {"ssn": "drop"}}
    consumer |= {"to": ["changelog:files/lake"], "enabled": False}
    manager.start(consumers={"c": consumer})
    manager.follow("Edit c")
    target = manager.page.get_by_role("group", name="Settings of target 1")
    target.get_by_text("Filter, mask and select").click()
    target.get_by_role("button", name="Add mask").click()
    target.get_by_label("Masks: name").last.fill("email")
    target.get_by_label("Masks: value").last.fill("null")
    manager.press("Save")
    manager.expect_heading("c")
    assert manager.saved()["consumers"]["c"]["to"][0]["mask"] == {"ssn": "drop", "email": "null"}

    manager.follow("Edit c")
    manager.page.get_by_role("button", name="Add mask").first.click()
    manager.field("Masks: name").nth(1).fill("n")
    manager.field("Masks: value").nth(1).fill("drop")
    manager.press("Save")
    manager.sees("would get n unmasked")


def test_a_misspelt_mask_is_named_in_the_preview_and_before_saving(manager):
    begin_consumer(manager, [{"email": "ann@example.com"}])
    manager.unfold("Filter, mask and select")
    manager.field("Only rows where").fill("email <>")
    manager.field("Sample message").fill('{"email": "a"}')
    manager.press("Parse sample")
    manager.sees("not an SQL expression")
    manager.field("Only rows where").fill("")
    manager.sees("1 row")
    manager.press("Add mask")
    manager.field("Masks: name").fill("mail")
    manager.field("Masks: value").fill("null")
    manager.sees("No row has had the masked mail")
    manager.press("Create and start")
    expect(manager.page.get_by_role("dialog")).to_contain_text("the masked mail")


@pytest.mark.parametrize("kind", ["delta", "iceberg"])
def test_a_keyed_table_with_partitions(manager, tools, catalog, kind):
    changes = [(1, 2, "a"), (1, 1, "older"), (2, 1, "b"), (2, 2, "gone"), (3, 1, "c")]
    messages = [{"id": key, "v": version, "note": note} for key, version, note in changes]
    begin_consumer(manager, messages, connections={"lake": catalog.connection()})
    if kind == "delta":
        table = Table.delta(tools, manager.forebay.dir / "files/t")
        manager.field("Target connection").select_option("delta")
        manager.field("Target folder").fill("files/t")
    else:
        table = Table.iceberg(tools, catalog)
        manager.field("Target connection").select_option("lake")
        manager.field("Target table").fill(table.place["name"])
        manager.unfold("Target options")
        manager.field("Partition by").fill("bucket(4, id)")
    manager.field("One row for each key").select_option("columns")
    manager.field("Key columns").fill("id")
    manager.field("Newest by the column").fill("v")
    manager.field("Delete a key when").fill("note = 'gone'")
    create(manager, 5)
    assert [(row["id"], row["note"]) for row in table.rows("duckdb")] == [(1, "a"), (3, "c")]
    expect(manager.cells("Targets").first).to_contain_text("snapshot")
    expect(manager.cells("Targets").first).to_contain_text("file")


def test_a_database_is_mirrored_by_the_short_path(manager, kafka, postgres):
    prefix, mirror = unique("shop"), new_database(postgres)

    def change(op, key, lsn, **after):
        source = {"connector": "postgresql", "table": "orders", "lsn": lsn, "ts_ms": 1}
        row = {"id": key, **after}
        before, after = (row, None) if op == "d" else (None, row)
        event = {"op": op, "before": before, "after": after, "source": source}
        return Message(json.dumps(event).encode(), key=json.dumps({"id": key}))

    topic = kafka.create(f"{prefix}.public.orders")
    kafka.publish(topic, [change("c", 1, 1, n=1), change("c", 2, 2, n=2)])
    kafka.publish(topic, [change("u", 1, 3, n=10), change("d", 2, 4)])
    manager.start(connections={"log": kafka.connection(), "db": mirror.connection()})
    manager.follow("Mirror a database")
    manager.field("Source connection").select_option("log")
    manager.field("Source topic prefix").fill(prefix)
    manager.field("Target connection").select_option("db")
    assert manager.barriers() == []
    manager.press("Create and start")
    manager.sees("4 delivered")
    assert mirror.query("SELECT id, n FROM orders") == [{"id": 1, "n": 10}]


def test_an_http_target_signs_in_by_oauth(manager, issuer, gate):
    manager.forebay.env["SSL_CERT_FILE"] = str(issuer.certificates.ca)
    begin_consumer(manager, [{"id": 1}])
    manager.field("Target connection").select_option("http")
    manager.field("Target URL").fill(gate.url)
    manager.field("Sign in with").select_option("aws")
    manager.sees("only the config file can set it")
    manager.field("Sign in with").select_option("oauth")
    auth = issuer.oauth()
    manager.field("Token URL").fill(auth["token_url"])
    manager.field("Client ID").fill(auth["client_id"])
    manager.field("Client secret").fill(SECRET)
    create(manager, 1)
    assert [json.loads(body)["id"] for _, body in gate.admitted] == [1]
    manager.follow("Edit in.jsonl")
    expect(manager.field("Client ID")).to_have_value(auth["client_id"])
    assert SECRET not in manager.page.content() + str(manager.saved())


def test_a_connection_signs_in_by_a_token(manager, issuer, gate, catalog):
    gate.upstream = catalog.url
    manager.start()
    manager.follow("Add a connection")
    manager.choose("Iceberg catalog")
    manager.field("URL").fill(gate.url)
    manager.press("Test")
    manager.sees("the credentials were refused")
    manager.field("Sign in with").select_option("token")
    manager.field("Bearer token").fill(issuer.issue())
    manager.press("Test")
    manager.sees("The connection works")
    assert manager.barriers() == []


def test_a_job_runs_after_a_commit(manager):
    script = 'echo "$FOREBAY_VAR_landed_rows $FOREBAY_VAR_region" >> ../told'
    write_job(manager.forebay, "Report", f"type = 'command'\nrun = ['sh', '-c', '{script}']")
    schedules = [{"job": "Report", "cron": "0 2 29 2 *", "environment": "dev"}]
    begin_consumer(manager, [[{"n": 1}, {"n": 2}]], projects=[PROJECT | {"schedules": schedules}])
    manager.field("Run a job after each commit").select_option("Report")
    manager.field("Environment").select_option("prod")
    create(manager, 1)
    assert wait_until(lambda: lines(manager.forebay, "told")) == ["2 eu"]
    manager.follow("Jobs")
    expect(manager.cells("Schedules")).to_contain_text(["0 2 29 2 * in UTC", "Feb 2", "commits to"])
    assert manager.barriers() == []
