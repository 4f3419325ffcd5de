"""Kafka through confluent-kafka. Reads are `read_committed` and commit to no group."""

from contextlib import closing, suppress
from functools import cached_property
from typing import Any

from confluent_kafka import (
    OFFSET_BEGINNING,
    Consumer,
    ConsumerGroupTopicPartitions,
    KafkaError,
    KafkaException,
    Producer,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient, OffsetSpec  # type: ignore[attr-defined]
from confluent_kafka.cimpl import NewTopic

from testbed.brokers.base import Broker, Message, Queue, Traits, text_if_possible
from testbed.host import LOOPBACK, unique
from testbed.proxy import Proxy
from testbed.waiting import PATIENCE_S, wait_until

LARGEST_BYTES = 64 << 20


class Kafka(Broker):
    type = "kafka"
    service_name = "kafka"
    url_setting = "BROKERS"
    proxy_setting = "PROXY_PORTS"
    traits = Traits(1_048_000, peek_is_a_delivery=False, durable=True)
    live_settings = {"BROKERS": "HOST:PORT of a listener with no TLS and no login"}

    def connection(self, via: Proxy | None = None) -> dict[str, Any]:
        return {"type": self.type, "brokers": f"{LOOPBACK}:{via.port}" if via else self.url}

    def connection_with_password(self, password: str) -> dict[str, Any] | None:
        if "USERNAME" not in self.settings:
            return None
        sasl = {"mechanism": "PLAIN", "username": self.settings["USERNAME"], "password": password}
        return {"type": self.type, "brokers": self.settings["SASL_PLAINTEXT_BROKERS"], "sasl": sasl}

    def proxy(self) -> Proxy:
        """A proxy on a port that the broker advertises; holding the port is the claim to it."""

        def claim() -> Proxy | None:
            for pair in self.settings[self.proxy_setting].split(","):
                advertised, actual = map(int, pair.split(":"))
                with suppress(OSError):
                    return Proxy(actual, advertised)
            return None

        return self.cleanup.enter_context(wait_until(claim, "a free proxied listener"))

    def client_config(self) -> dict[str, Any]:
        return {"bootstrap.servers": self.url, "message.max.bytes": LARGEST_BYTES, "log_level": 2}

    @cached_property
    def admin(self) -> AdminClient:
        return AdminClient(self.client_config())

    def producer_config(self) -> dict[str, Any]:
        """As the Java client has it."""
        return {"enable.idempotence": True, "partitioner": "murmur2_random"}

    def producer(self, options: dict[str, Any] | None = None) -> Producer:
        """With librdkafka's own defaults, later batches overtake one that is sent again."""
        return Producer(self.client_config() | self.producer_config() | (options or {}))

    @cached_property
    def _producer(self) -> Producer:
        return self.producer({"queue.buffering.max.messages": 0})

    @cached_property
    def _drained(self) -> dict[tuple[str, int], int]:
        """The offset at which the next `receive` reads each partition."""
        return {}

    def create(
        self, name: str | None = None, *, partitions: int = 1, config: dict[str, str] | None = None
    ) -> Queue:
        queue = self._queue(name or unique("q"))
        topic = NewTopic(queue.name, partitions, 1, config=config or {})
        self.admin.create_topics([topic])[queue.name].result(PATIENCE_S)
        wait_until(lambda: len(self._partitions(queue)) == partitions, "the topic's partitions")
        wait_until(lambda: self._leaders_answer(queue), "the partitions' leaders")
        if not self._private:
            self.cleanup.callback(self.delete, queue)
        return queue

    def adopt(self, name: str) -> Queue:
        """A topic cannot be emptied, so its source is a new group that starts at its end."""
        queue, group = self._queue(name), unique("forebay-conformance-")
        with closing(Consumer(self.client_config() | {"group.id": group})) as consumer:
            for number in self._partitions(queue):
                partition = TopicPartition(name, number)
                _, end = consumer.get_watermark_offsets(partition, PATIENCE_S)
                consumer.commit(offsets=[TopicPartition(name, number, end)], asynchronous=False)
                self._drained[name, number] = end
        source: Any = {"address": queue.source, "group": group}
        return Queue(name, source, queue.target)

    def delete(self, queue: Queue) -> None:
        try:
            self.admin.delete_topics([queue.name])[queue.name].result(PATIENCE_S)
        except KafkaException as error:
            if error.args[0].code() != KafkaError.UNKNOWN_TOPIC_OR_PART:
                raise
        for number in [number for topic, number in self._drained if topic == queue.name]:
            del self._drained[queue.name, number]

    def _partitions(self, queue: Queue) -> list[int]:
        return list(self.admin.list_topics(queue.name, PATIENCE_S).topics[queue.name].partitions)

    def _leaders_answer(self, queue: Queue) -> bool:
        """The metadata names a new partition's leader before that broker accepts records for it."""
        latest = OffsetSpec.latest()  # type: ignore[no-untyped-call]
        ends = {TopicPartition(queue.name, n): latest for n in self._partitions(queue)}
        answers = self.admin.list_offsets(ends).values()
        return not any(answer.exception(PATIENCE_S) for answer in answers)

    def send(self, queue: Queue, messages: list[Message]) -> None:
        results: list[KafkaError | None] = []
        for message in messages:
            self._producer.produce(
                queue.name,
                message.body,
                message.key,
                headers=message.headers,
                on_delivery=lambda error, _: results.append(error),
            )
        unsent = self._producer.flush(PATIENCE_S)
        errors = {str(error) for error in results if error}
        assert not unsent and not errors, f"{unsent} unsent to {queue.name}; errors: {errors}"

    def _read(self, queue: Queue) -> list[Any]:
        """The records from where `receive` left off to the end of each partition."""
        reading = {"group.id": "testbed", "enable.auto.commit": False, "enable.partition.eof": True}
        quick = {"fetch.wait.max.ms": 10, "auto.offset.reset": "earliest"}
        unfinished = set(self._partitions(queue))
        records: list[Any] = []

        def at_end() -> bool:
            while unfinished and (record := consumer.poll(0.1)) is not None:
                if (error := record.error()) is None:
                    records.append(record)
                elif error.code() == KafkaError._PARTITION_EOF:
                    unfinished.discard(record.partition() or 0)
                else:
                    raise KafkaException(error)
            return not unfinished

        with closing(Consumer(self.client_config() | reading | quick)) as consumer:
            offsets = {n: self._drained.get((queue.name, n), OFFSET_BEGINNING) for n in unfinished}
            consumer.assign([TopicPartition(queue.name, *start) for start in offsets.items()])
            wait_until(at_end, f"the end of {queue.name}", interval=0)
        return records

    def receive(self, queue: Queue) -> list[Message]:
        messages = []
        for record in self._read(queue):
            self._drained[queue.name, record.partition()] = record.offset() + 1
            headers = {name: text_if_possible(value) for name, value in record.headers() or []}
            key = text_if_possible(record.key())
            messages.append(Message(record.value(), key, headers, record))
        return messages

    def committed(self, group: str) -> int:
        """The sum of a group's offsets."""
        (reply,) = self.admin.list_consumer_group_offsets(
            [ConsumerGroupTopicPartitions(group)]
        ).values()
        return sum(max(it.offset, 0) for it in reply.result().topic_partitions)

    def count(self, queue: Queue) -> int:
        return len(self._read(queue))
