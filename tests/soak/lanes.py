"""Every kind of target, each with a way to read back what it holds without Forebay."""

import json
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import chain
from typing import Any

from pyspark.sql.streaming.datasource import ReadAllAvailable

from forebay.spark import ForebayDataSource, SourceError
from soak.rig import TOKEN, Rig
from testbed import Proxy, read_changelog, unique
from testbed.brokers import Broker
from testbed.host import LOOPBACK, free_port
from testbed.tables import Table

Rows = list[dict[str, Any]]
SPARK_CONSUMER = "kafka"


@dataclass
class Lane:
    kind: str
    target: Any
    #: What docs/guarantees.md promises for the way out of the spool.
    exactly_once: bool
    read: Callable[[], Rows]


def _lines(text: bytes) -> Rows:
    return [json.loads(line) for line in text.splitlines()]


def changelog(rig: Rig) -> Lane:
    name = unique("lake")
    folder = rig.forebay.dir / name
    return Lane("change log", f"changelog:{name}", True, lambda: read_changelog(folder))


def routes(rig: Rig) -> Lane:
    whole = changelog(rig)
    return replace(whole, kind="routes", target=f"{whole.target}/{{part}}")


def delta(rig: Rig) -> Lane:
    table = Table.delta(rig.tools, rig.forebay.dir / unique("table"))
    return Lane("Delta", table.address, True, table.rows)


def iceberg(rig: Rig) -> Lane:
    table = Table.iceberg(rig.tools, rig.catalog)
    return Lane("Iceberg", f"iceberg:{table.place['name']}", True, table.rows)


def file(rig: Rig) -> Lane:
    path = rig.forebay.dir / f"{unique('out')}.jsonl"
    return Lane("file", f"file:{path.name}", True, lambda: _lines(path.read_bytes()))


def postgres(rig: Rig) -> Lane:
    table = unique()
    return Lane("Postgres", f"postgres:{table}", True, lambda: rig.postgres.query(f"TABLE {table}"))


def _broker(kind: str, broker: Broker, exactly_once: bool, address: str = "") -> Lane:
    queue = broker.create()

    def read() -> Rows:
        return [json.loads(message.body or b"") for message in broker.drain(queue)]

    return Lane(kind, address.format(queue.name) or queue.target, exactly_once, read)


def kafka(rig: Rig) -> Lane:
    return _broker("Kafka", rig.kafka, True)


def rabbitmq(rig: Rig) -> Lane:
    return _broker("RabbitMQ", rig.rabbitmq, False)


def amqp(rig: Rig) -> Lane:
    return _broker("AMQP 1.0", rig.rabbitmq, False, "amqp:/queues/{}")


def pubsub(rig: Rig) -> Lane:
    return _broker("Pub/Sub", rig.pubsub, False)


def http(rig: Rig) -> Lane:
    """A server that remembers idempotency keys, and so must take each message once."""
    requests: set[tuple[str, bytes]] = set()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            size = int(self.headers["Content-Length"] or -1)
            if size >= 0 and len(body := self.rfile.read(size)) == size:
                requests.add((self.headers["Idempotency-Key"], body))
                self.send_response(204)
                self.end_headers()

        def log_message(self, format: str, *args: Any) -> None:
            pass

    class Server(ThreadingHTTPServer):
        def handle_error(self, *_: Any) -> None:
            """Connections are cut on purpose."""

    server = rig.enter_context(Server((LOOPBACK, free_port()), Handler))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    rig.callback(server.shutdown)
    proxy = rig.proxies["http"] = rig.enter_context(Proxy(server.server_port))

    def read() -> Rows:
        return [row for _, body in requests for row in _lines(body)]

    return Lane("HTTP, by its keys", f"http://{LOOPBACK}:{proxy.port}/", True, read)


def spark(rig: Rig) -> Lane:
    """Forebay's Python source, called as Spark's micro-batch engine calls it, with no JVM."""
    options = {"url": f"http://{LOOPBACK}:{rig.port}", "token": TOKEN, "retrySeconds": "0"}
    source = ForebayDataSource(options | {"consumer": SPARK_CONSUMER, "lane": "soak"})
    rows: Rows = []
    ended = threading.Event()

    def retried(step: Callable[..., Any], *arguments: Any) -> Any:
        """A failed query is restarted, and takes up the step that its checkpoint names."""
        while not ended.wait(0.05):
            with suppress(SourceError):
                return step(*arguments)
        raise SystemExit

    def query() -> None:
        reader = source.streamReader(retried(source.schema))

        def read(start: Any, end: Any) -> Rows:
            batches: Any = chain.from_iterable(map(reader.read, reader.partitions(start, end)))
            return [row for batch in batches for row in batch.to_pylist()]

        start = reader.initialOffset()
        while True:
            end = retried(reader.latestOffset, start, ReadAllAvailable())
            if end != start:
                rows.extend(retried(read, start, end))
                retried(reader.commit, end)
                start = end

    threading.Thread(target=query, daemon=True).start()
    rig.callback(ended.set)
    return Lane("Spark", {"address": "spark:soak", "token": TOKEN}, True, lambda: rows)
