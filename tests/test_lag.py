"""How many messages wait at the broker."""

import pytest

from testbed import wait_until

STREAM = {"arguments": {"x-queue-type": "stream"}}
SOURCES = [
    ("kafka", {"partitions": 2}),
    ("rabbitmq", {}),
    ("rabbitmq", STREAM),
    ("amqp_rabbitmq", STREAM),
    ("sqs", {}),
]


@pytest.mark.parametrize(("name", "options"), SOURCES)
def test_the_lag_is_what_a_node_has_not_taken(forebay, postgres, request, name, options):
    broker, proxy = request.getfixturevalue(name), postgres.proxy()
    queue = broker.create(**options)
    broker.publish(queue, ["x"] * 60)
    proxy.refuse()
    source = {"address": queue.source, "max_in_flight": 10}
    forebay.config(
        connections={
            queue.source.partition(":")[0]: broker.connection(),
            "db": postgres.connection(proxy),
        },
        consumers={queue.name: {"from": source, "ack": "delivered", "to": [f"db:{queue.name}"]}},
    )

    def lag():
        return forebay.status()["consumers"][queue.name]["source"]["lag"]

    assert lag() is None
    forebay.start()
    forebay.wait_for(queue.name, pending=10)
    wait_until(lambda: lag() == 50, "a lag of 50", interval=0.5)
    assert "50 messages waiting at the broker" in forebay.cli("status").stdout
    proxy.thaw()
    forebay.wait_for(queue.name, delivered=60)
    wait_until(lambda: lag() == 0, "the lag to end", interval=0.5)
