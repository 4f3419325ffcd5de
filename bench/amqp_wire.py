"""Filling and emptying a RabbitMQ queue as fast as the broker can go.

pika builds the frames, but deliveries are only skimmed: a client that decodes them is slower than
the broker, and would measure itself.
"""

import socket
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pika
from pika import frame, spec

CHANNEL = 1
PREFETCH = 10_000
ACK_EVERY = 1_000
_FRAME_HEAD = struct.Struct(">BHI")


class _Link:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.unread = b""

    def send(self, method: Any, channel: int = CHANNEL) -> None:
        self.socket.sendall(frame.Method(channel, method).marshal())

    def read_more(self) -> None:
        data = self.socket.recv(1 << 20)
        if not data:
            raise ConnectionError("RabbitMQ closed the connection")
        self.unread += data

    def expect(self, kind: type) -> Any:
        while True:
            size, reply = frame.decode_frame(self.unread)
            self.unread = self.unread[size:]
            method = getattr(reply, "method", None)
            if isinstance(method, kind):
                return method
            if isinstance(method, spec.Connection.Close | spec.Channel.Close):
                raise ConnectionError(f"RabbitMQ said: {method.reply_text}")
            if reply is None:
                self.read_more()


@contextmanager
def _open(url: str) -> Iterator[_Link]:
    place = pika.URLParameters(url)
    login = f"\0{place.credentials.username}\0{place.credentials.password}"
    with socket.create_connection((place.host, place.port), timeout=120) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        link = _Link(connection)
        connection.sendall(frame.ProtocolHeader().marshal())
        link.expect(spec.Connection.Start)
        link.send(spec.Connection.StartOk({}, "PLAIN", login), 0)
        tune = link.expect(spec.Connection.Tune)
        link.send(spec.Connection.TuneOk(tune.channel_max, tune.frame_max, heartbeat=0), 0)
        link.send(spec.Connection.Open(place.virtual_host), 0)
        link.expect(spec.Connection.OpenOk)
        link.send(spec.Channel.Open())
        link.expect(spec.Channel.OpenOk)
        yield link
        link.send(spec.Connection.Close(200, "done", 0, 0), 0)
        link.expect(spec.Connection.CloseOk)


def fill(url: str, queue: str, bodies: Sequence[bytes]) -> None:
    """Publish persistent messages, each smaller than a frame, and wait until they are on disk."""
    publish = frame.Method(CHANNEL, spec.Basic.Publish(routing_key=queue)).marshal()
    persistent = spec.BasicProperties(delivery_mode=2)
    heads = {
        size: publish + frame.Header(CHANNEL, size, persistent).marshal()
        for size in set(map(len, bodies))
    }
    with _open(url) as link:
        link.send(spec.Tx.Select())
        for start in range(0, len(bodies), 5_000):
            batch = bodies[start : start + 5_000]
            frames = (heads[len(body)] + frame.Body(CHANNEL, body).marshal() for body in batch)
            link.socket.sendall(b"".join(frames))
            link.send(spec.Tx.Commit())
            link.expect(spec.Tx.CommitOk)


def drain(url: str, queue: str, count: int) -> Iterator[bytes]:
    """The bodies of the `count` messages in a queue, acknowledged in batches."""
    with _open(url) as link:
        link.send(spec.Basic.Qos(prefetch_count=PREFETCH))
        link.send(spec.Basic.Consume(queue=queue))
        link.expect(spec.Basic.ConsumeOk)
        taken = 0
        while True:
            data, at = link.unread, 0
            while at + _FRAME_HEAD.size <= len(data):
                kind, _, size = _FRAME_HEAD.unpack_from(data, at)
                end = at + _FRAME_HEAD.size + size
                if end >= len(data):
                    break
                if kind == spec.FRAME_BODY:
                    yield data[end - size : end]
                    taken += 1
                    if taken % ACK_EVERY == 0 or taken == count:
                        link.send(spec.Basic.Ack(taken, multiple=True))
                at = end + 1
            link.unread = data[at:]
            if taken >= count:
                return
            link.read_more()
