"""Tables in object stores and catalogs, under kills, lost replies and outages."""

import json
import re
import threading
import time
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from testbed import Message, aws, free_port, unique, wait_until
from testbed.feed import consume, deliver, feed, trouble
from testbed.host import LOOPBACK
from testbed.iceberg import Catalog
from testbed.services.iceberg import IcebergService
from testbed.tables import Table

COMMIT = re.compile(rb"^(PUT \S+/_delta_log/\d+\.json|POST \S+/tables/\S+) ")
KILLS, MESSAGES_A_KILL = 50, 40


def delta_in(tools, s3, via=None):
    options = s3.connection()["options"]
    place = {"format": "delta", "path": f"s3://{s3.bucket}/t", "options": options}
    target = {"address": "s3:t", "table": "delta"}
    return Table(tools, "delta", target, {"s3": s3.connection(via)}, place)


@pytest.fixture
def remote_tables(tools, s3, catalog):
    """A table of each format, and the proxy that Forebay reaches it through."""
    proxies, iceberg = [s3.proxy(), catalog.proxy()], Table.iceberg(tools, catalog)
    iceberg.connections = {"lake": catalog.connection(proxies[1])}
    return list(zip([delta_in(tools, s3, proxies[0]), iceberg], proxies, strict=True))


@pytest.mark.timeout(900)
@pytest.mark.parametrize("broker_name", ["rabbitmq", "pubsub", "kafka"])
def test_kills_lost_replies_and_a_second_node_lose_and_double_nothing(
    request, new_forebay, remote_tables, broker_name
):
    broker, nodes = request.getfixturevalue(broker_name), [new_forebay(), new_forebay()]
    # Only through a proxy does Pub/Sub's emulator notice that a client was killed.
    via = broker.proxy() if broker_name == "pubsub" else None
    connections, lost = {broker.type: broker.connection(via)}, []
    for table, proxy in remote_tables:
        connections |= table.connections
        commits = count(1)
        proxy.loses_reply = lambda sent, commits=commits: bool(
            COMMIT.match(sent) and next(commits) % 7 == 0 and not lost.append(sent[:4])
        )
    # Each node has a queue of its own, since a message that both had stored would come twice.
    options = {"pubsub": {"ack_deadline_seconds": 10}}.get(broker_name, {})
    queues = [broker.create(**options) for _ in nodes]
    if broker_name == "kafka":
        connections["kafka"]["options"] = {"group.instance.id": "one"}
    for node, queue in zip(nodes, queues, strict=True):
        consumer = {
            "from": queue.source,
            "mode": "payload",
            "to": [it.target for it, _ in remote_tables],
        }
        consumer |= {"batch": {"messages": 20, "ttl": "20ms"}}
        if broker_name == "kafka":
            consumer["from"] = {"address": queue.source, "group": unique("g")}
        if broker_name == "rabbitmq":
            consumer["dedup"] = {"header": "n"}
        node.config(connections=connections, consumers={"c": consumer})

    def traffic(number):
        numbers = range(number * MESSAGES_A_KILL, (number + 1) * MESSAGES_A_KILL)
        messages = [Message(json.dumps({"id": n}).encode(), headers={"n": str(n)}) for n in numbers]
        broker.publish(queues[0], messages[:-5])
        broker.publish(queues[1], messages[-5:])

    nodes[1].start()
    nodes[0].kill_repeatedly(traffic, times=KILLS, window=1.0)
    nodes[0].start()
    for node, share in zip(nodes, [MESSAGES_A_KILL - 5, 5], strict=True):
        for index in range(2):
            wait_until(
                lambda: node.lane("c", index)["delivered"] == KILLS * share,  # noqa: B023
                timeout=300,
                interval=0.5,
            )
    assert {*lost} == {b"PUT ", b"POST"}
    for table, _ in remote_tables:
        assert table.ids() == list(range(KILLS * MESSAGES_A_KILL))
        wait_until(lambda: len(table.live_files()) < 60, interval=1)  # noqa: B023


def test_a_store_or_catalog_that_is_down_pauses_its_lane(forebay, remote_tables):
    tables, proxies = zip(*remote_tables, strict=True)
    connections = tables[0].connections | tables[1].connections
    consume(forebay, *(it.target for it in tables), connections=connections, batch={"ttl": "20ms"})
    deliver(forebay, [{"id": 1}])
    for proxy in proxies:
        proxy.refuse()
    forebay.start()
    feed(forebay, [{"id": 2}])
    for index, (table, proxy) in enumerate(remote_tables):
        assert not trouble(forebay, "cannot", index)["error"]["needs_action"]
        proxy.thaw()
        forebay.wait_for("c", index, delivered=2, dead_letters=0)
        assert table.ids() == [1, 2]


def test_a_clock_that_is_ahead_leaves_no_snapshot_from_the_future(
    forebay, tools, catalog, slow_disk
):
    table = Table.iceberg(tools, catalog)
    consume(forebay, table.target, connections=table.connections)
    slow_disk.step_clock(8 * 24 * 3600)
    deliver(forebay, [{"id": 1}])
    slow_disk.step_clock(0)
    deliver(forebay, [{"id": 2}])
    times_ms = table.run("[it.timestamp_ms for it in t.load().snapshots()]")
    assert len(times_ms) == 2
    assert max(times_ms) <= time.time() * 1000


def test_azure_holds_a_delta_table_that_is_compacted(forebay, tools, azure_blob, tmp_path):
    target = {"address": "az:a b/t", "table": "delta", "keep_snapshots": "0s"}
    consume(
        forebay,
        target,
        connections={"az": azure_blob.connection()},
        batch={"messages": 1, "ttl": "1s"},
    )
    deliver(forebay, [{"id": n} for n in range(4)])
    forebay.cli("table", "compact", "az:a b/t")
    deliver(forebay, [{"id": 4.5}])
    for name in azure_blob.names():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(azure_blob.get(name))
    assert Table.delta(tools, tmp_path / "a b/t").ids() == [0, 1, 2, 3, 4.5]


@contextmanager
def vending(url, token, config):
    """Stands before Apache's catalog, to ask for a token and add credentials to its replies."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if self.headers["Authorization"] != f"Bearer {token}":
                return self.reply(
                    401, {"error": {"message": f"no {self.headers['Authorization']}"}}
                )
            body = self.rfile.read(int(self.headers["Content-Length"] or 0)) or None
            request = Request(url + self.path, body, {"Content-Type": "application/json"})
            try:
                answer = build_opener(ProxyHandler({})).open(request)
            except HTTPError as refusal:
                answer = refusal
            content = json.load(answer)
            if self.headers["X-Iceberg-Access-Delegation"] == "vended-credentials":
                content["storage-credentials"] = [{"prefix": "s3://", "config": config}]
            self.reply(answer.status, content)

        do_POST = do_GET

        def reply(self, status, content):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer((LOOPBACK, free_port()), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://{LOOPBACK}:{server.server_port}"
        server.shutdown()


def test_an_iceberg_table_in_s3_is_written_with_vended_credentials(
    request, forebay, tools, s3, tmp_path
):
    place = {"s3.endpoint": s3.url, "s3.path-style-access": "true", "client.region": "us-east-1"}
    role = {"RoleArn": "arn:aws:iam::000000000000:role/writer", "RoleSessionName": "test"}
    lent = aws.client("sts", s3.settings).assume_role(**role)["Credentials"]
    keys = {"access-key-id": "AccessKeyId", "secret-access-key": "SecretAccessKey"}
    keys["session-token"] = "SessionToken"
    config = place | {f"s3.{key}": lent[name] for key, name in keys.items()}
    service = IcebergService(tmp_path / "catalog")
    service.properties |= config | {"warehouse": f"s3://{s3.bucket}/w"}
    service.properties["io-impl"] = "org.apache.iceberg.aws.s3.S3FileIO"
    request.addfinalizer(service.destroy)
    service.start()

    with (
        closing(Catalog(service.settings)) as catalog,
        vending(catalog.url, "right", config) as url,
    ):
        table = Table.iceberg(tools, catalog)
        table.place["options"] = config | {"s3.region": "us-east-1"}

        def sign_in(token):
            connection = {"type": "iceberg", "url": url, "auth": {"type": "token", "token": token}}
            consume(
                forebay,
                table.target,
                connections={"lake": connection},
                batch={"messages": 1, "ttl": "1s"},
            )

        sign_in("wrong-token-123")
        refused = forebay.cli("check", "--connect", expect=1)
        assert "check `auth`" in refused.stdout + refused.stderr
        assert "wrong-token-123" not in refused.stdout + refused.stderr

        sign_in("right")
        deliver(forebay, [{"id": n} for n in range(3)])
        forebay.cli("table", "compact", table.address)
        assert (table.ids(), len(table.live_files())) == ([0, 1, 2], 1)
