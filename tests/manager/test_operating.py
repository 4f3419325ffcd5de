"""Lag, widening, draining, and the names that a broker lists."""

from contextlib import closing

from playwright.sync_api import expect

from testbed.brokers.rabbitmq import RabbitMq
from testbed.servicebus import feeds
from testbed.services.rabbitmq import ManagedRabbitMq

from .scenes import STRICT, down_url, start_consumer


def test_a_column_is_widened_and_its_dead_letter_lands(manager):
    shared = {"schemas": {"number": STRICT["schema"]}}
    start_consumer(manager, [{"n": 1}, {"n": 2**40}], tables=shared, schema="number")
    manager.forebay.wait_for("c", delivered=1, dead_letters=1)
    manager.open("/schemas/number", "number")
    manager.field("Column 1 type").fill("bigint")
    manager.press("Update schema")
    manager.follow("c")
    manager.press("Widen changelog:files/lake")
    expect(manager.button("Widen")).to_be_disabled()
    manager.field("Column").fill("n")
    manager.field("New type").fill("bigint")
    manager.press("Show the changes")
    manager.sees("from int to bigint")
    manager.field("New type").fill("")
    expect(manager.button("Widen")).to_be_disabled()
    manager.field("Column").fill("")
    manager.press("Show the changes")
    manager.sees("1 dead letter will be replayed")
    assert manager.barriers() == []
    manager.press("Widen")
    manager.forebay.wait_for("c", delivered=2, dead_letters=0)
    assert manager.forebay.rows("files/lake", "n") == [{"n": 1}, {"n": 2**40}]


def test_a_drain_delivers_what_waits_for_its_batch_and_start_takes_more(manager):
    start_consumer(manager, [{"n": 1}], batch={"ttl": "1h"})
    manager.forebay.wait_for("c", pending=1)
    manager.follow("c")
    manager.press("Drain")
    manager.press("Drain")
    manager.sees("Draining")
    manager.sees("All delivered")
    assert manager.forebay.rows("files/lake", "n") == [{"n": 1}]
    manager.press("Start c")
    expect(manager.page.locator(".consumer .badge").first).to_have_text("Running")


def test_what_waits_at_the_broker_is_shown(manager, rabbitmq):
    queue = rabbitmq.create()
    rabbitmq.publish(queue, ["{}"] * 5)
    source = {"address": queue.source, "max_in_flight": 1}
    consumer = {"from": source, "ack": "delivered", "to": [down_url()]}
    manager.start(connections={"rabbitmq": rabbitmq.connection()}, consumers={"c": consumer})
    manager.sees("4 at the broker")


def offered(manager, connection, management_url, label):
    manager.start(connections={"bus": connection | {"options": {"management_url": management_url}}})
    manager.follow("New passthrough")
    manager.field("Source connection").select_option("bus")
    manager.sees("to pick from")
    manager.page.get_by_label(label).last.focus()
    options = manager.page.locator("datalist option")
    expect(options.first).to_be_attached()
    return [option.get_attribute("value") for option in options.all()]


def test_rabbitmqs_queues_are_listed(manager, start_service):
    settings = start_service(ManagedRabbitMq).settings
    with closing(RabbitMq(settings)) as rabbitmq:
        queue, url = rabbitmq.create(), settings["MANAGEMENT_URL"]
        assert offered(manager, rabbitmq.connection(), url, "Source queue") == [queue.name]


def test_service_buses_queues_and_subscriptions_are_listed(manager, servicebus):
    names = {"/$Resources/queues": ["orders"], "/$Resources/topics": ["events"]}
    names["/events/subscriptions"] = ["lake"]
    with feeds.serving(servicebus.stand_in.namespace, names) as url:
        listed = offered(manager, servicebus.connection(), url, "Source queue")
    assert listed == ["events/subscriptions/lake", "orders"]
