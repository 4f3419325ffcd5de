"""Back-pressure against a broker that has stopped answering, through `forebay publish`."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from testbed import unique, wait_until

CAPACITY, LINES = 20, 50
BODIES = [str(number).encode() for number in range(LINES)]


class Publishing:
    """`forebay publish`, connected and reading from a pipe."""

    def __init__(self, forebay, queue, *flags):
        self.queue = queue
        path = forebay.dir / unique("pipe")
        os.mkfifo(path)
        self.running = forebay.start("publish", queue.target, path.name, "--json", *flags)
        self.pipe = open(wait_until(lambda: self._open(path), "a reader"), "wb")  # noqa: SIM115
        os.set_blocking(self.pipe.fileno(), True)
        self.running.wait_for_log("publishing to")

    def _open(self, path):
        self.running.assert_alive()
        try:
            return os.open(path, os.O_WRONLY | os.O_NONBLOCK)
        except OSError:
            return None

    def feed(self, bodies):
        with self.pipe:
            self.pipe.write(b"\n".join(bodies) + b"\n")

    def wait_until_stuck_with(self, *, rejected, unsent):
        self.running.wait_for_log(f"0 sent, {rejected} rejected, {unsent} unsent\n")

    def result(self):
        return self.running.wait(), json.loads(self.running.stdout)


def check_each_strategy(forebay, broker, block, unblock):
    ordered = broker.traits.ordered

    def start(strategy, *flags):
        queue = broker.create(**(ordered or {}))
        return Publishing(forebay, queue, "--back-pressure", strategy, *flags)

    reject, wait, elastic = start(f"reject:{CAPACITY}"), start(f"wait:{CAPACITY}"), start("elastic")
    impatient = start("elastic", "--timeout", "1s")
    block()
    for publishing in (reject, wait, elastic, impatient):
        publishing.feed(BODIES)
    reject.wait_until_stuck_with(rejected=LINES - CAPACITY, unsent=CAPACITY)
    wait.wait_until_stuck_with(rejected=0, unsent=CAPACITY)
    elastic.wait_until_stuck_with(rejected=0, unsent=LINES)
    assert impatient.result() == (1, {"sent": 0, "rejected": 0, "unsent": LINES})
    unblock()

    for publishing, sent in [(reject, CAPACITY), (wait, LINES), (elastic, LINES)]:
        counts = {"sent": sent, "rejected": LINES - sent, "unsent": 0}
        assert publishing.result() == (int(sent < LINES), counts)
        # A request that timed out while the broker was blocked may have arrived as well.
        arrived = list(dict.fromkeys(m.body for m in broker.drain(publishing.queue, sent)))
        assert (sorted(arrived, key=int) if ordered is None else arrived) == BODIES[:sent]


def test_on_a_frozen_broker_reject_fails_wait_blocks_and_elastic_grows(forebay, broker, proxy):
    forebay.config(connections={broker.type: broker.connection(via=proxy)})
    check_each_strategy(forebay, broker, proxy.freeze, proxy.thaw)


def test_a_publish_under_a_memory_alarm_never_looks_successful(forebay, private_rabbitmq):
    broker = private_rabbitmq
    forebay.config(connections={broker.type: broker.connection()})
    alarm = broker.memory_alarm
    check_each_strategy(forebay, broker, lambda: alarm(True), lambda: alarm(False))


def test_a_direct_publisher_on_a_frozen_broker_stays_bounded(forebay, broker, proxy):
    forebay.config(connections={broker.type: broker.connection(via=proxy)})
    flags = ["--direct", "--back-pressure", f"wait:{CAPACITY}", "--timeout", "2s"]
    publishing = Publishing(forebay, broker.create(), *flags)
    proxy.freeze()
    with ThreadPoolExecutor(1) as feeder:
        feeding = feeder.submit(publishing.feed, [b"x" * 100_000] * 1000)
        code, counts = publishing.result()
        with pytest.raises(BrokenPipeError):
            feeding.result()
    proxy.refuse()
    assert (code, counts["unsent"]) == (1, CAPACITY)
    # Of 100 MB, no more has been sent than the sockets' buffers hold.
    assert counts["sent"] < 300


def test_a_direct_publisher_has_delivered_everything_when_it_ends(forebay, broker):
    queue = broker.create()
    forebay.config(connections={broker.type: broker.connection()})
    done = forebay.cli("publish", queue.target, "--direct", stdin=b"\n".join(BODIES))
    assert done.stdout == f"{LINES} sent, 0 rejected, 0 unsent\n"
    assert sorted((message.body for message in broker.drain(queue, LINES)), key=int) == BODIES


def test_a_publisher_reconnects_and_keeps_order(forebay, broker, proxy):
    forebay.config(connections={broker.type: broker.connection(via=proxy)})
    ordered = broker.traits.ordered
    publishing = Publishing(forebay, broker.create(**(ordered or {})), "--back-pressure", "wait:7")
    proxy.freeze(requests=False)
    publishing.feed(BODIES)
    publishing.wait_until_stuck_with(rejected=0, unsent=7)
    proxy.cut()
    proxy.thaw()
    assert publishing.result() == (0, {"sent": LINES, "rejected": 0, "unsent": 0})
    arrived = list(dict.fromkeys(m.body for m in broker.drain(publishing.queue, LINES)))
    assert (sorted(arrived, key=int) if ordered is None else arrived) == BODIES
