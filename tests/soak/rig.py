"""The servers of one soak, each behind a proxy, and the Forebay that uses them."""

import http.client
import json
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, TypeVar

from testbed.brokers.kafka import Kafka
from testbed.brokers.pubsub import PubSub
from testbed.brokers.rabbitmq import RabbitMq
from testbed.endpoint import Endpoint
from testbed.forebay import Forebay, Json, check_counts, find_binary
from testbed.host import LOOPBACK, free_port
from testbed.iceberg import Catalog
from testbed.postgres import Postgres
from testbed.proxy import Proxy
from testbed.services.pool import private_service
from testbed.slow_disk import SlowDisk
from testbed.tables import Tools

E = TypeVar("E", bound=Endpoint)
TOKEN = "soak-test-token-0123456789"


class Rig(ExitStack):
    def start(self, folder: Path) -> None:
        with ThreadPoolExecutor() as pool:
            kafka, pubsub = pool.submit(self._own, Kafka), pool.submit(self._own, PubSub)
            rabbitmq, postgres = pool.submit(self._own, RabbitMq), pool.submit(self._own, Postgres)
            catalog = pool.submit(self._own, Catalog)
        self.catalog, self.tools = catalog.result(), self.enter_context(closing(Tools(folder)))
        self.kafka, self.pubsub = kafka.result(), pubsub.result()
        self.rabbitmq, self.postgres = rabbitmq.result(), postgres.result()
        self._make_logins_cheap()
        self.servers: dict[str, Endpoint] = {
            each.service_name: each
            for each in (self.kafka, self.pubsub, self.rabbitmq, self.postgres, self.catalog)
        }
        self.proxies: dict[str, Proxy] = {name: each.proxy() for name, each in self.servers.items()}
        #: Held while a server restarts, so that what the soak itself sent is never in doubt.
        self.in_use: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self.port = free_port()
        self.disk = SlowDisk(folder)
        self.forebay = self.enter_context(closing(Forebay(find_binary(), folder)))
        self.forebay.env.update(self.disk.env)

    def _own(self, kind: type[E]) -> E:
        service = self.enter_context(private_service(kind.service_name))
        return self.enter_context(closing(kind(service.settings, service)))

    def _make_logins_cheap(self) -> None:
        """SCRAM takes a debug build most of a short life, and no kill would meet a commit."""
        rules = self.postgres.service.folder / "data/pg_hba.conf"
        rules.write_text(rules.read_text().replace("scram-sha-256", "password"))
        self.postgres.query("SELECT pg_reload_conf()")

    def connections(self) -> dict[str, Any]:
        tables = {name: each.connection(self.proxies[name]) for name, each in self.servers.items()}
        # A restarted member takes its partitions back at once, not after its session ends.
        tables["kafka"]["options"] = {"group.instance.id": "soak"}
        tables["amqp"] = {"type": "amqp", "url": tables["rabbitmq"]["url"].removesuffix("/%2f")}
        return tables

    def request(self, path: str, body: bytes | None = None, **headers: str) -> tuple[int, bytes]:
        """Ask Forebay's server. The status is 0 if no answer came."""
        with closing(http.client.HTTPConnection(LOOPBACK, self.port, timeout=20)) as client:
            try:
                headers["Authorization"] = f"Bearer {TOKEN}"
                client.request("GET" if body is None else "POST", path, body, headers)
                reply = client.getresponse()
                return reply.status, reply.read()
            except (OSError, http.client.HTTPException):
                return 0, b""

    def status(self) -> Json | None:
        """The live status, checked to add up; None until Forebay is ready."""
        if self.request("/readyz")[0] != 200:
            return None
        code, body = self.request("/api/v1/status")
        return check_counts(json.loads(body)) if code == 200 else None
