"""What holds on every screen: text stays text, the keyboard is enough, and axe is content."""

import json

from playwright.sync_api import expect

from testbed import toml
from testbed.api import TOKEN
from testbed.brokers.base import Message

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
LONG = "12345678901234567890123"
JOB = {
    "name": MARKUP,
    "components": [
        {"name": "Start", "type": "start", "next": [MARKUP]},
        {"name": MARKUP, "type": "command", "run": ["echo", MARKUP]},
    ],
}
PROJECT = {"group": MARKUP, "name": "p/q", "environments": ["dev"], "versions": {"v": "jobs"}}


def check(manager):
    assert manager.page.locator("img[src=x], b").count() == 0
    assert manager.barriers() == []


def test_empty_screens_are_accessible(manager):
    manager.serve()
    manager.field("Token").fill("wrong")
    manager.press("Sign in")
    manager.sees("That is not the token")
    check(manager)
    manager.field("Token").fill(TOKEN)
    manager.press("Sign in")
    manager.sees("From a connection string to rows")
    check(manager)
    for route, heading in {
        "/connections": "Connections",
        "/new/connection": "New connection",
        "/new/passthrough": "New passthrough consumer",
        "/new/mirror": "Mirror a database",
        "/schemas": "Schemas",
        "/new/schema": "New schema",
        "/dead-letters": "Dead letters",
        "/jobs": "Jobs",
        "/change-logs": "Change logs",
        "/jobs/trigger": "Jobs",
        "/nowhere": "This page cannot be shown",
    }.items():
        manager.open(route, heading)
        check(manager)
    manager.press("Sign out")
    expect(manager.field("Token")).to_be_visible()


def start_busy(manager, rabbitmq):
    queue = rabbitmq.create()
    good = json.dumps({"id": 9007199254740993, MARKUP: MARKUP, "list": [1, 2]})
    bad = f'{{"id": {LONG}, "note": "{MARKUP}"}}'
    rabbitmq.publish(queue, [good, Message(bad.encode(), headers={MARKUP: MARKUP})])
    columns = [{"name": "id", "type": "bigint"}, {"name": MARKUP, "type": "string"}]
    target = {"address": "changelog:files/lake", "name": MARKUP, "batch": {"ttl": 0}}
    manager.forebay.write("jobs/job.toml", toml.document(JOB))
    manager.start(
        projects=[PROJECT],
        connections={"rabbitmq": rabbitmq.connection()},
        schemas={"order": {"columns": columns}},
        consumers={
            "orders": {"from": queue.source, "mode": "payload", "schema": "order", "to": [target]},
            "stuck": {"from": f"rabbitmq:{MARKUP}", "to": ["file:files/out.jsonl"]},
        },
    )
    manager.forebay.wait_for("orders", delivered=1, dead_letters=1)
    return good, bad


def test_busy_screens_are_accessible_and_keep_markup_and_digits(manager, rabbitmq):
    good, bad = start_busy(manager, rabbitmq)
    manager.sees("1 consumer needs attention")
    manager.sees(f"rabbitmq:{MARKUP}")
    check(manager)
    manager.follow("1 dead letter")
    manager.expect_heading("Dead letters")
    check(manager)
    manager.page.get_by_role("button", name="View dead letter").click()
    expect(manager.front.get_by_label("Payload")).to_have_text(bad)
    expect(manager.front.locator(".mono :is(dt, dd)")).to_contain_text([MARKUP, MARKUP])
    check(manager)

    manager.open("/consumers/orders", "orders")
    check(manager)
    manager.follow(MARKUP)
    expect(manager.cells("Rows")).to_contain_text(["9007199254740993", MARKUP])
    check(manager)
    for route, heading in {
        "/change-logs": "Change logs",
        "/connections": "Connections",
        "/connections/rabbitmq": "rabbitmq",
        "/schemas": "Schemas",
        "/schemas/order": "order",
        "/consumers/orders/edit": "Edit orders",
    }.items():
        manager.open(route, heading)
        check(manager)

    manager.press("Stop and edit")
    expect(manager.button("Save")).to_be_enabled()
    manager.field("Sample message").fill(good)
    manager.press("Parse sample")
    expect(manager.cells("Preview rows")).to_have_text(["9007199254740993", MARKUP])
    for tab in ("Basics", "Schema", "Windows", "Advanced"):
        manager.tab(tab)
        check(manager)

    manager.open("/jobs", "Jobs")
    check(manager)
    manager.follow(MARKUP)
    manager.expect_heading(MARKUP)
    check(manager)
    manager.press("Run now")
    check(manager)
    manager.press("Run")
    expect(manager.page.get_by_label(f"Output of {MARKUP}")).to_have_text(MARKUP)
    check(manager)
    manager.open("/jobs/history", "Jobs")
    check(manager)


def test_late_rows_are_shown_with_their_digits(manager):
    columns = [{"name": "n", "type": "bigint"}, {"name": "at", "type": "timestamp"}]
    consumer = {
        "from": "file:in",
        "mode": "payload",
        "schema": {"columns": columns},
        "watermark": {"column": "at"},
        "window": {"size": "1m", "aggregate": {"total": "sum(n)"}},
        "batch": {"ttl": 0},
        "to": ["changelog:lake"],
    }
    manager.forebay.write("in/a.jsonl", '{"n": 1, "at": "2020-01-02T00:00:00Z"}\n')
    manager.start(consumers={"c": consumer})
    manager.forebay.wait_for("c", delivered=1)
    manager.forebay.write("in/b.jsonl", '{"n": 9007199254740993, "at": "2020-01-01T00:00:00Z"}\n')
    manager.forebay.wait_for("c", late_rows=1)
    manager.open("/consumers/c", "c")
    manager.press("Show 1 late rows")
    expect(manager.cells("Late rows").last).to_contain_text("9007199254740993")
    check(manager)


def test_the_keyboard_alone_gets_from_a_connection_string_to_rows(manager, rabbitmq):
    queue = rabbitmq.create()
    rabbitmq.publish(queue, ['{"lines": [{"sku": "A"}, {"sku": "B"}]}'])
    page = manager.page

    def enter(target, text="", key="Enter"):
        manager.tab_to(target)
        page.keyboard.type(text)
        if key:
            page.keyboard.press(key)

    manager.serve()
    enter(manager.field("Token"), TOKEN)
    enter(page.get_by_role("link", name="New consumer"))
    expect(page.get_by_role("heading", name="New consumer")).to_be_focused()
    enter(manager.button("New connection for source"))
    enter(manager.field("Connection string"), rabbitmq.url)
    expect(manager.field("Source queue")).to_be_focused()
    page.keyboard.type(queue.name)
    enter(manager.field("Target connection"), "Change", key=None)
    enter(manager.field("Target folder"), key="End")
    page.keyboard.type("lake")
    enter(manager.button("Peek at the source"))
    enter(manager.button("Peek anyway"))
    enter(manager.button("A row for each lines ×2"), key="Space")
    manager.sees("2 rows")
    expect(manager.button("A row for each lines ×2")).to_be_focused()
    enter(page.get_by_role("tab", name="Basics"), key="End")
    enter(manager.field("Batch TTL"), "0")
    enter(manager.button("Create and start"))

    manager.sees("1 delivered")
    assert manager.forebay.rows("files/lake", "sku") == [{"sku": "A"}, {"sku": "B"}]

    manager.tab_to(manager.button(f"Stop {queue.name}"))
    rabbitmq.publish(queue, ['{"lines": []}'])
    manager.sees("2 delivered")
    page.keyboard.press("Enter")
    expect(manager.button(f"Start {queue.name}")).to_be_enabled()
    expect(manager.button(f"Stop {queue.name}")).to_be_focused()
