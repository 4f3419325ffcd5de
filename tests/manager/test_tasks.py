"""What people come to the manager to do, against real brokers."""

import json
import shutil

from playwright.sync_api import expect

from testbed.brokers.base import Message
from testbed.host import CHECKOUT, unique
from testbed.waiting import wait_until

ORDER = '{"order": 9007199254740993, "lines": [{"sku": "A", "qty": 1}, {"sku": "B", "qty": 2}]}'


def test_a_connection_is_made_and_tested_and_its_secret_is_never_shown(manager, rabbitmq):
    manager.start()
    manager.follow("Add a connection")
    manager.field("Connection string").fill(rabbitmq.connection_with_password("mistyped")["url"])
    manager.press("Test")
    manager.sees("the credentials were refused")

    manager.field("URL").fill(rabbitmq.url)
    manager.field("Name").fill("bus")
    manager.press("Test")
    manager.sees("The connection works")
    manager.press("Save connection")
    manager.press("Test bus")
    manager.sees("The connection bus works")

    manager.follow("bus")
    manager.sees("Saved, and never shown again")
    expect(manager.field("URL")).to_have_value("")
    credentials = rabbitmq.url.split("//")[1].split("@")[0]
    assert credentials not in manager.page.content()
    assert list(manager.saved()["connections"]["bus"]["url"]) == ["secret"]


def test_a_passthrough_consumer_forwards_messages(manager, kafka, rabbitmq):
    source, target = kafka.create(), rabbitmq.create()
    kafka.publish(source, [Message(b"one", headers={"trace": "1"})])
    manager.start(connections={"kafka": kafka.connection(), "rabbitmq": rabbitmq.connection()})
    manager.follow("New passthrough")
    manager.field("Source connection").select_option("kafka")
    manager.field("Source topic").focus()
    expect(manager.page.locator(f"datalist option[value='{source.name}']")).to_be_attached()
    manager.field("Source topic").fill(source.name)

    manager.press("Create and start")
    expect(manager.field("Target connection")).to_have_accessible_description("Choose one.")
    manager.field("Target connection").select_option("rabbitmq")
    manager.field("Target queue").fill(target.name)
    manager.press("Create and start")

    manager.expect_heading(source.name)
    manager.sees("1 delivered")
    assert rabbitmq.drain(target, 1) == [Message(b"one", headers={"trace": "1"})]
    assert manager.saved()["consumers"] == {
        source.name: {"from": source.source, "to": [target.target]}
    }


def test_a_peek_is_previewed_and_becomes_rows_in_a_table(manager, rabbitmq, postgres):
    queue, table = rabbitmq.create(), unique()
    rabbitmq.publish(queue, [Message(ORDER.encode(), headers={"trace": "t1", "other": "x"})])
    manager.start(connections={"rabbitmq": rabbitmq.connection()})
    manager.follow("New passthrough")
    manager.field("Source connection").select_option("rabbitmq")
    manager.field("Source queue").fill(queue.name)
    manager.press("Open advanced editor")

    manager.expect_heading("New consumer")
    expect(manager.field("Source queue")).to_have_value(queue.name)
    expect(manager.button("Parse sample")).to_be_disabled()
    expect(manager.field("Row path")).to_have_count(0)
    manager.choose("Payload")
    manager.press("Peek at the source")
    manager.press("Peek anyway")
    manager.sees("1 row")
    manager.press("A row for each lines ×2")
    expect(manager.field("Row path")).to_have_value("$.lines[*]")
    expect(manager.cells("Preview rows")).to_have_text(
        ["A", "1", "9007199254740993", "null", "B", "2", "9007199254740993", "null"]
    )
    manager.field("Headers to forward").select_option("chosen")
    manager.field("trace").check()

    manager.press("New connection for target")
    manager.field("Connection string").fill(postgres.url)
    manager.press("Save connection")
    manager.field("Target table").fill(table)
    manager.press("Create and start")
    manager.sees("1 delivered")
    rows = postgres.query(f'SELECT sku, "order", _headers FROM {table} ORDER BY sku')
    assert rows == [
        {"sku": sku, "order": 9007199254740993, "_headers": {"trace": "t1"}} for sku in "AB"
    ]


def test_a_running_consumer_must_be_stopped_before_it_is_edited(manager, pubsub):
    source = pubsub.create()
    consumer = {"from": source.source, "to": ["changelog:files/lake"]}
    manager.start(connections={"pubsub": pubsub.connection()}, consumers={"orders": consumer})
    manager.follow("Edit orders")
    manager.sees("orders is running")
    expect(manager.field("Source subscription")).to_be_disabled()
    expect(manager.button("Save")).to_be_disabled()

    manager.press("Stop and edit")
    expect(manager.button("Save")).to_be_enabled()
    manager.tab("Advanced")
    manager.field("Ack deadline").fill("30s")
    manager.forebay.cli("start", "orders")
    manager.press("Save")
    expect(manager.page.locator("form .notice")).to_contain_text("running")
    assert manager.saved()["consumers"]["orders"] == consumer

    manager.forebay.cli("stop", "orders")
    manager.press("Save and start")
    manager.expect_heading("orders")
    expect(manager.button("Stop orders")).to_be_visible()
    assert manager.saved()["consumers"]["orders"]["from"] == {
        "address": source.source,
        "ack_deadline": "30s",
    }


def test_a_schema_is_fixed_and_a_dead_letter_is_replayed(manager, rabbitmq):
    queue = rabbitmq.create()
    rabbitmq.publish(queue, ['{"day": "24.12.2025"}', '{"day": "never"}'])
    consumer = {"from": queue.source, "mode": "payload", "schema": "days", "batch": {"ttl": 0}}
    manager.start(
        connections={"rabbitmq": rabbitmq.connection()},
        schemas={"days": {"columns": [{"name": "day", "type": "date"}]}},
        consumers={"orders": consumer | {"to": ["changelog:files/lake"]}},
    )
    manager.follow("2 dead letters")
    manager.follow("Fix the schema")
    manager.field("Column 1 pattern").fill("%d.%m.%Y")
    manager.press("Update schema")

    manager.expect_heading("Dead letters")
    views = manager.page.get_by_role("button", name="View dead letter")
    views.first.click()
    expect(manager.front.get_by_label("Payload")).to_have_text('{"day": "24.12.2025"}')
    manager.press("Replay")
    expect(views).to_have_count(1)
    manager.press("Drop all")
    manager.press("Drop")
    manager.sees("None left")
    manager.forebay.wait_for("orders", delivered=1, discarded=1, dead_letters=0)

    manager.follow("Change logs")
    manager.follow("changelog:files/lake")
    expect(manager.cells("Rows").first).to_have_text("2025-12-24")
    target = rabbitmq.create()
    manager.press("Replay")
    manager.field("Target connection").select_option("rabbitmq")
    manager.field("Target queue").fill(target.name)
    manager.press("Start the replay")
    manager.expect_heading("orders-replay")
    assert [json.loads(each.body)["day"] for each in rabbitmq.drain(target, 1)] == ["2025-12-24"]


def test_a_schema_update_reaches_only_the_chosen_consumers(manager, rabbitmq):
    queues = {name: rabbitmq.create() for name in ("follows", "stays", "leaves")}
    old = [{"name": "id", "type": "bigint"}]
    shared = {"mode": "payload", "schema": "order", "batch": {"ttl": 0}}
    manager.start(
        connections={"rabbitmq": rabbitmq.connection()},
        schemas={"order": {"columns": old}},
        consumers={
            name: shared | {"from": queue.source, "to": [f"changelog:files/{name}"]}
            for name, queue in queues.items()
        },
    )
    manager.follow("Schemas")
    manager.follow("order")
    manager.press("Change to built-in for leaves")
    manager.press("Change to built-in")
    expect(manager.field("leaves")).to_have_count(0)

    manager.press("Add column")
    manager.field("Column 2 name").fill("note")
    manager.field("Column 2 type").fill("strnig")
    manager.field("stays").uncheck()
    manager.press("Update schema")
    expect(manager.field("Column 2 type")).to_have_attribute("aria-invalid", "true")
    expect(manager.field("Column 2 type")).to_be_focused()
    expect(manager.field("Column 2 name")).to_have_value("note")
    manager.field("Column 2 type").fill("string")
    manager.press("Update schema")
    manager.expect_heading("Schemas")

    schemas = {name: each["schema"] for name, each in manager.saved()["consumers"].items()}
    assert schemas == {"follows": "order", "stays": {"columns": old}, "leaves": {"columns": old}}
    for name, row in {"follows": {"id": 1, "note": "new"}, "stays": {"id": 1}}.items():
        rabbitmq.publish(queues[name], ['{"id": 1, "note": "new"}'])
        manager.forebay.wait_for(name, delivered=1)
        assert manager.forebay.rows(f"files/{name}", "* EXCLUDE (_spool, _seq, _row)") == [row]


def test_jobs_run_by_hand_and_by_message_and_are_in_the_history(manager, pubsub):
    requests, results = pubsub.create(), pubsub.create()
    shutil.copytree(CHECKOUT / "examples/jobs/jobs", manager.forebay.dir / "jobs")
    project = (CHECKOUT / "examples/jobs/forebay.toml").read_text().partition("[[projects]]")
    config = "".join(project[1:]).replace("schedules_enabled = true", "")
    manager.start(config, connections={"pubsub": pubsub.connection()})

    manager.follow("Jobs")
    manager.follow("Load Orders")
    expect(manager.page.locator(".graph .node")).to_have_count(6)
    manager.press("Run now")
    manager.field("Environment").select_option("prod")
    manager.field("region").fill("apac")
    manager.press("Run")
    expect(manager.page.get_by_label("Output of Report")).to_contain_text("weekly report for apac")

    manager.open("/jobs/trigger", "Jobs")
    manager.field("Source connection").select_option("pubsub")
    manager.field("Source subscription").fill("missing")
    manager.page.get_by_role("switch", name="Send a message on success").check()
    manager.field("Success connection").select_option("pubsub")
    manager.field("Success topic").fill(results.target.partition(":")[2])
    manager.press("Test")
    manager.sees("a name was not found")
    manager.field("Source subscription").fill(requests.source.partition(":")[2])
    manager.press("Save trigger")
    wait_until(lambda: "trigger" in manager.saved())
    expect(manager.page.locator("[aria-busy]")).to_have_count(0)

    pubsub.publish(requests, [(CHECKOUT / "examples/jobs/requests/load-orders.json").read_text()])
    manager.follow("Projects")
    manager.sees("1 run waiting")
    manager.field("Schedules of Sales / Warehouse").check()
    assert [json.loads(each.body)["state"] for each in pubsub.drain(results, 1)] == ["SUCCESS"]
    manager.follow("History")
    expect(manager.cells("Runs")).to_contain_text(["Success", "message", "Success", "hand"])
