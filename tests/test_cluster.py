"""Three nodes on a Kafka cluster of three brokers, through every fault at once."""

import json
import random
import shutil
import signal
import threading
import time
from collections import Counter
from contextlib import closing

import pytest
from confluent_kafka import ConsumerGroupTopicPartitions, TopicPartition
from confluent_kafka.admin import NewTopic

from conftest import skipped_if_not_installed
from testbed import read_changelog, unique, wait_until
from testbed.brokers.kafka import Kafka
from testbed.services.kafka import KafkaCluster
from testbed.tables import Table

KILLS, KEYS, PARTITIONS = 50, 200, 6
SESSION_S = 2
TOPIC, DEAD, GROUP = "orders", "orders-dead", "forebay-c"


@pytest.fixture
def cluster(tmp_path):
    service = KafkaCluster(tmp_path / "kafka")
    with skipped_if_not_installed():
        service.start()
    with closing(Kafka(service.settings, service)) as kafka:
        topics = [NewTopic(TOPIC, PARTITIONS, 3), NewTopic(DEAD, 1, 3)]
        for made in kafka.admin.create_topics(topics).values():
            made.result()
        yield service, kafka
        service.stop(crash=True)


def is_bad(number):
    return number % 97 == 96


class Feed(threading.Thread):
    """Numbered messages, each a newer value of its key. A few are not JSON."""

    def __init__(self, kafka):
        super().__init__(daemon=True)
        self.producer, self.ended = kafka.producer(), threading.Event()
        self.count, self.errors = 0, []

    def run(self):
        while not self.ended.wait(0.02):
            for number in range(self.count, self.count + 3):
                key = number % KEYS
                body = f"bad {number}" if is_bad(number) else json.dumps({"id": number, "k": key})
                self.producer.produce(
                    TOPIC, body, str(key), on_delivery=lambda error, _: self.errors.append(error)
                )
            self.count += 3
            self.producer.poll(0)

    def end(self):
        self.ended.set()
        self.join()
        assert self.producer.flush(120) == 0 and not any(self.errors)


def committed(kafka):
    asked = [TopicPartition(TOPIC, number) for number in range(PARTITIONS)]
    request = [ConsumerGroupTopicPartitions(GROUP, asked)]
    found = kafka.admin.list_consumer_group_offsets(request)[GROUP]
    if found.exception():
        return 0
    return sum(max(it.offset, 0) for it in found.result().topic_partitions)


@pytest.mark.timeout(1800)
def test_four_targets_have_each_message_once_and_each_key_at_its_newest(
    cluster, new_forebay, postgres, catalog, tools, tmp_path
):
    (service, kafka), rng = cluster, random.Random(1)
    rows, latest, log = unique("t"), unique("t"), tmp_path / "log"
    lakes = [Table.delta(tools, tmp_path / "delta"), Table.iceberg(tools, catalog)]
    keyed = [Table.delta(tools, tmp_path / "latest"), Table.iceberg(tools, catalog)]
    session = {"session.timeout.ms": str(SESSION_S * 1000)}
    config = {
        "connections": {
            "kafka": kafka.connection() | {"options": session},
            "db": postgres.connection(),
            "lake": catalog.connection(),
        },
        "consumers": {
            "c": {
                "from": f"kafka:{TOPIC}",
                "mode": "payload",
                "ack": "delivered",
                "batch": {"ttl": "700ms"},
                "dead_letters_to": {"address": f"kafka:{DEAD}", "transactions": False},
                "to": [
                    f"db:{rows}",
                    f"changelog:{log}",
                    *(table.address for table in lakes),
                    {"address": f"db:{latest}", "key": ["k"]},
                    *({"address": table.address, "key": ["k"]} for table in keyed),
                ],
            }
        },
    }
    running, left_out = {}, Counter()

    def add():
        node = new_forebay()
        node.config(**config)
        running[node] = node.start()
        return node

    def status(node):
        running[node].assert_alive()
        return node.status()["consumers"]["c"]

    def busy():
        """One that holds messages which are not in every target yet."""

        def find():
            nodes = rng.sample([*running], len(running))
            return next((it for it in nodes if status(it)["spool"]["undelivered"]), None)

        return wait_until(find, "a node to be at work", 300)

    def note(node):
        left_out.update({lane["name"]: lane["duplicates"] for lane in status(node)["targets"]})

    def freeze():
        node = busy()
        process = running.pop(node)
        process.process.send_signal(signal.SIGSTOP)
        time.sleep(4 * SESSION_S)
        process.process.send_signal(signal.SIGCONT)
        running[node] = process

    feed = Feed(kafka)
    feed.start()
    for _ in range(3):
        add()
    for kill in range(KILLS):
        node = busy()
        time.sleep(rng.random() * 1.5)
        note(node)
        running[node].kill()
        if rng.random() < 0.5:
            shutil.rmtree(node.data_dir)
        running[node] = node.start()
        if kill % 12 == 5:
            freeze()
        if kill in (10, 30):
            add()
        if kill in (15, 35):
            node = busy()
            running.pop(node).stop()
            shutil.rmtree(node.data_dir)
        if kill == 25:
            service.lose(rng.randrange(service.SIZE))
    feed.end()
    wait_until(lambda: committed(kafka) == feed.count, "the group to reach the end", 600, 1)
    for node, process in running.items():
        note(node)
        process.stop()

    good = [number for number in range(feed.count) if not is_bad(number)]
    found = {
        "postgres": postgres.query(f"SELECT id FROM {rows}"),
        "changelog": read_changelog(log, "id"),
        **{table.format: table.rows() for table in lakes},
    }
    for name, all_rows in found.items():
        counts = Counter(row["id"] for row in all_rows)
        lost, repeated = len(set(good) - counts.keys()), counts.total() - len(counts)
        assert (name, lost, repeated, len(counts)) == (name, 0, 0, len(good))
    newest = sorted({number % KEYS: number for number in good}.items())
    for all_rows in [postgres.query(f"SELECT * FROM {latest}"), *(it.rows() for it in keyed)]:
        assert sorted((row["k"], row["id"]) for row in all_rows) == newest
    letters = {letter.body for letter in kafka.receive(kafka._queue(DEAD))}
    assert letters == {b"bad %d" % number for number in range(feed.count) if is_bad(number)}
    # Otherwise no two nodes ever held the same message, and the test has shown nothing.
    assert min(left_out.values()) > 0, left_out
    print(f"{feed.count} messages; left out as repeats: {dict(left_out)}")
