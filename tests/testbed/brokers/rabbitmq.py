"""RabbitMQ through pika. A message's key is its routing key, so only an exchange can carry one."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import pika

from testbed.brokers.base import Broker, Message, Queue, Traits
from testbed.host import unique
from testbed.proxy import Proxy


class RabbitMq(Broker):
    type = service_name = "rabbitmq"
    url_setting = "URL"
    traits = Traits(16 << 20, keys=False, ids=False, durable=True)
    live_settings = {"URL": "amqp[s]://USER:PASSWORD@HOST:PORT/VHOST"}

    def connection(self, via: Proxy | None = None) -> dict[str, Any]:
        return {"type": self.type, "url": self.url_via(via)}

    def connection_with_password(self, password: str) -> dict[str, Any]:
        url = self.url.replace(f":{urlsplit(self.url).password}@", f":{password}@")
        return {"type": self.type, "url": url}

    @contextmanager
    def channel(self) -> Iterator[Any]:
        """A pika channel on a new connection, which survives neither a restart nor a thread."""
        with pika.BlockingConnection(pika.URLParameters(f"{self.url}?heartbeat=0")) as connection:
            yield connection.channel()

    def ctl(self, *args: str) -> str:
        """Run `rabbitmqctl`. It takes a second of CPU, so do not poll with it."""
        command = [self.settings["CTL"], "--quiet", *args]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    def memory_alarm(self, raised: bool) -> None:
        """Block or unblock every publisher."""
        assert self.service
        self.ctl("set_vm_memory_high_watermark", "0" if raised else "0.6")

    def append(self, stream: Queue, *entries: str | list[str] | None) -> None:
        """Write to a stream's log as the stream protocol does, a chunk for each entry.

        Text is a message, a list is a gzipped sub-batch, and None is a consumer's stored offset.
        """

        def section(body: str) -> str:
            return f'0, 83, 117, 160, {len(body)}, "{body}"'

        def write(number: int, entry: str | list[str] | None) -> str:
            if entry is None:
                return f'osiris:write_tracking(Log, <<"other">>, {{offset, {number}}})'
            if isinstance(entry, str):
                return f"osiris:write(Log, <<{section(entry)}>>)"
            plain = "<<" + ", ".join(f"{len(it) + 5}:32, {section(it)}" for it in entry) + ">>"
            batch = f"{{batch, {len(entry)}, 1, byte_size({plain}), zlib:gzip({plain})}}"
            return f"osiris:write(Log, {batch})"

        name = f'rabbit_misc:r(<<"/">>, queue, <<"{stream.name}">>)'
        steps = [f"{{ok, Queue}} = rabbit_amqqueue:lookup({name})", "Log = amqqueue:get_pid(Queue)"]
        for number, entry in enumerate(entries):
            # The call returns once the chunk is written.
            steps += [write(number, entry), "osiris:read_tracking(Log)"]
        self.ctl("eval", ", ".join(steps) + ".")

    def create(
        self,
        name: str | None = None,
        *,
        quorum: bool = False,
        arguments: dict[str, Any] | None = None,
    ) -> Queue:
        queue = self._queue(name or unique("q"))
        kind = {"x-queue-type": "quorum" if quorum else "classic"}
        with self.channel() as channel:
            channel.queue_declare(queue.name, durable=True, arguments=kind | (arguments or {}))
        if not self._private:
            self.cleanup.callback(self.delete, queue)
        return queue

    def delete(self, queue: Queue) -> None:
        with self.channel() as channel:
            channel.queue_delete(queue.name)

    def send(self, queue: Queue, messages: list[Message]) -> None:
        with self.channel() as channel:
            keyed = f"{queue.name}.keyed"
            if any(message.key for message in messages):
                channel.exchange_declare(keyed, "fanout", durable=True, auto_delete=True)
                channel.queue_bind(queue.name, keyed)
            # pika waits for each confirm in turn; a transaction is as safe and far quicker.
            channel.tx_select()
            for number, message in enumerate(messages, 1):
                route = (keyed, message.key) if message.key else ("", queue.name)
                properties = pika.BasicProperties(headers=message.headers or None, delivery_mode=2)
                channel.basic_publish(*route, message.body or b"", properties)
                if number % 2000 == 0:
                    channel.tx_commit()
            channel.tx_commit()

    def receive(self, queue: Queue) -> list[Message]:
        taken: list[Message] = []
        with self.channel() as channel:
            ready = channel.queue_declare(queue.name, passive=True).method.message_count
            if not ready:
                return []
            channel.basic_qos(prefetch_count=min(ready, 2000))
            for method, properties, body in channel.consume(queue.name, inactivity_timeout=2):
                if method is None:
                    break
                key = None if method.routing_key == queue.name else method.routing_key
                taken.append(Message(body, key, dict(properties.headers or {}), properties))
                last_tag = method.delivery_tag
                if len(taken) == min(ready, 2000):
                    break
            # Cancelled first, so that the acknowledgement does not bring more deliveries.
            channel.cancel()
            if taken:
                channel.basic_ack(last_tag, multiple=True)
        return taken

    def count(self, queue: Queue) -> int:
        with self.channel() as channel:
            return int(channel.queue_declare(queue.name, passive=True).method.message_count)
