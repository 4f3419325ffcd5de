"""Real Spark reads `spark:` lanes. A JVM is dear, so each test covers much."""

import io
import json
import os
import signal
import subprocess
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path
from urllib.parse import urlsplit

import fastavro
import psutil
import pyarrow.parquet as pq
import pytest
from pyspark.errors import StreamingQueryException
from pyspark.taskcontext import TaskContext

import forebay.spark as forebay_spark
from conftest import skipped_if_not_installed
from testbed import Proxy, free_port, spark, wait_until
from testbed.host import LOOPBACK
from testbed.services.base import end_group
from testbed.spark_lane import LaneNode

SLOW_S = 900
ORDER = {
    "type": "record",
    "name": "Order",
    "fields": [{"name": "id", "type": "long"}, {"name": "line", "type": "string"}],
}
TYPED = {
    "id": ("bigint", 2**53 + 1, 2**53 + 1),
    "line": ("string", "Köln", "Köln"),
    "a.b": ("int", 7, 7),
    "ok": ("boolean", True, True),
    "f": ("float", 0.5, 0.5),
    "price": ("decimal(9,2)", "1.10", Decimal("1.10")),
    "day": ("date", "2025-03-30", date(2025, 3, 30)),
    "at": ("timestamp", "2025-03-30T02:30:00.000001Z", datetime(2025, 3, 30, 2, 30, 0, 1, UTC)),
    "local": ("timestamp_ntz", "2025-03-30T02:30:00", datetime(2025, 3, 30, 2, 30)),
    "tags": ("map<string,int>", {"k": 1}, [("k", 1)]),
    "items": ("array<struct<n:double,j:json>>", [{"n": 1.5, "j": [1]}], [{"n": 1.5, "j": "[1]"}]),
}


@pytest.fixture
def session():
    # Each task may fail once.
    with skipped_if_not_installed(), spark.local_session({"spark.master": "local[2,2]"}) as session:
        yield session


@pytest.mark.timeout(2400)
def test_a_batch_that_is_run_again_has_the_same_rows_and_a_cut_one_fails(
    session, forebay, tmp_path
):
    columns = [{"name": n, "type": kind, "path": f"$['{n}']"} for n, (kind, *_) in TYPED.items()]
    node = LaneNode(forebay, schema={"columns": columns}, watermark={"column": "at", "delay": "1m"})
    node.start()
    node.send([{name: sent for name, (_, sent, _) in TYPED.items()}])
    node.send({"id": number} for number in range(1, 6))
    written, retried = [], tmp_path / "retried"

    def fail_once(value):
        if TaskContext.get().attemptNumber() == 0 and not retried.exists():
            retried.touch()
            raise OSError("the task fails")
        return value

    def sink(rows, number):
        if not written:
            assert rows.rdd.map(fail_once).count() == 4 and retried.exists()
        written.append((number, rows.toArrow().to_pylist()))
        if len(written) in (1, 3):
            raise OSError("the driver stops between the sink's write and the commit")

    def run(url=node.url):
        options = {**node.options, "url": url, "maxMessages": 4}
        rows = forebay_spark.read(session, **options)
        assert rows.schema["at"].metadata == {"spark.watermarkDelayMs": 60_000}
        writer = rows.writeStream.foreachBatch(sink).trigger(availableNow=True)
        writer.option("checkpointLocation", str(tmp_path / "checkpoint")).start().awaitTermination()

    for _ in range(2):
        with pytest.raises(StreamingQueryException, match="the driver stops"):
            run()
        node.running.kill()
        node.start()
    run()
    assert [number for number, _ in written] == [0, 0, 1, 1]
    assert written[0] == written[1] and written[2] == written[3]
    assert [row["_seq"] for row in written[1][1] + written[3][1]] == list(range(6))
    assert {name: written[0][1][0][name] for name in TYPED} == {n: t[2] for n, t in TYPED.items()}
    forebay.wait_for("c", delivered=6, pending=0)

    node.send({"line": "x" * 1000} for _ in range(4))
    with CuttingProxy(node.port) as proxy, pytest.raises(StreamingQueryException, match="was cut"):
        run(proxy.url(node.url))
    assert len(written) == 4


class CuttingProxy(Proxy):
    """Ends every reply after 2,500 bytes, which only one with rows exceeds."""

    async def _pump(self, reader, writer, *, upward):
        if upward:
            return await super()._pump(reader, writer, upward=upward)
        left = 2500
        while left and (data := await reader.read(left)):
            writer.write(data)
            left -= len(data)
        writer.write_eof()


def committed_rows(folder):
    """What Spark's file sink has committed, by its own log."""
    logs = [path for path in folder.glob("_spark_metadata/*") if not path.name.startswith(".")]
    entries = [json.loads(line) for log in logs for line in log.read_text().splitlines()[1:]]
    files = {urlsplit(entry["path"]).path for entry in entries}
    return [row for file in files for row in pq.read_table(file).to_pylist()]


def avro(number):
    body = io.BytesIO()
    fastavro.schemaless_writer(body, ORDER, {"id": number, "line": f"order {number}"})
    return body.getvalue()


class Driver:
    def __init__(self, cluster, folder, *args):
        conf = [f"--conf={key}={value}" for key, value in (spark.CONF | cluster.conf).items()]
        program = Path(__file__).with_name("programs") / "spark_to_parquet.py"
        self.command = [spark.SUBMIT, "--master", cluster.settings["MASTER"], *conf, program, *args]
        self.folder, self.log, self.process = folder, folder / "driver.log", None

    def start(self):
        env = {**os.environ, **spark.ENV, "SPARK_LOCAL_DIRS": str(self.folder)}
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                self.command, cwd=self.folder, env=env, stdout=log, stderr=log, process_group=0
            )

    def kill(self):
        if self.process and self.process.poll() is None:
            end_group(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def assert_alive(self):
        assert self.process.poll() is None, self.log.read_text()[-6000:]


@pytest.mark.timeout(2400)
def test_two_nodes_feed_a_cluster_through_a_kill_of_each_part(
    pubsub, new_forebay, spark_cluster, tmp_path, request
):
    queues = {name: pubsub.create(ack_deadline_seconds=10) for name in ["orders", "notes"]}
    formats = {
        "orders": {"format": "avro", "avro": {"schema_file": "order.avsc"}},
        "notes": {"format": "string", "schema": {"columns": [{"name": "line", "type": "string"}]}},
    }
    nodes, urls = [new_forebay(), new_forebay()], []
    for node in nodes:
        port, lane = free_port(), {"address": "spark:rows", "token": "t"}
        urls.append(f"http://{LOOPBACK}:{port}")
        node.write("order.avsc", json.dumps(ORDER))
        node.config(
            server={"listen": f"{LOOPBACK}:{port}"},
            connections={"pubsub": pubsub.connection(via=pubsub.proxy())},
            consumers={
                name: {"from": queue.source, "mode": "payload", "to": [lane], **formats[name]}
                for name, queue in queues.items()
            },
        )
    sent = []

    def publish(count=200):
        numbers = range(len(sent) // 2, len(sent) // 2 + count)
        pubsub.publish(queues["orders"], [avro(number) for number in numbers])
        pubsub.publish(queues["notes"], [f"note {number}" for number in numbers])
        sent.extend(f"{kind} {number}" for kind in ["order", "note"] for number in numbers)

    def has_everything():
        driver.assert_alive()
        return {row["line"] for row in committed_rows(tmp_path / "out")} == set(sent)

    def kill_during_a_batch(kill):
        planned = set((tmp_path / "checkpoint/offsets").glob("[0-9]*"))
        publish()
        is_new = lambda: set((tmp_path / "checkpoint/offsets").glob("[0-9]*")) - planned  # noqa: E731
        wait_until(is_new, "a new micro-batch", SLOW_S, interval=0.02)
        kill()
        publish()

    # Each node alone at first, since the emulator may give everything to one stream.
    for node in nodes:
        running = node.start()
        publish()
        for name in queues:
            node.wait_for(name, held=200)
        running.stop()
    runs = [node.start() for node in nodes]
    driver = Driver(spark_cluster, tmp_path, ",".join(urls), "t", tmp_path, *queues)
    request.addfinalizer(driver.kill)
    driver.start()
    wait_until(has_everything, "the first rows", SLOW_S, interval=1)

    executors = wait_until(lambda: len(found := spark_cluster.executors()) == 2 and found)
    kill_during_a_batch(executors[0].kill)
    wait_until(has_everything, "the rows after the executor's kill", SLOW_S, interval=1)
    assert not executors[0].is_running() or executors[0].status() == psutil.STATUS_ZOMBIE

    kill_during_a_batch(runs[0].kill)
    nodes[0].start()
    wait_until(has_everything, "the rows after the node's kill", SLOW_S, interval=1)

    kill_during_a_batch(driver.kill)
    driver.start()
    wait_until(has_everything, "the rows after the driver's kill", SLOW_S, interval=1)

    def lanes():
        return [node.lane(name) for node in nodes for name in queues]

    wait_until(lambda: not any(lane["pending"] for lane in lanes()), "Spark to finish", SLOW_S)
    driver.kill()
    rows = committed_rows(tmp_path / "out")
    assert {row["line"] for row in rows} == set(sent)
    assert all(row["line"] == f"order {row['id']}" for row in rows if row["id"] is not None)
    origins = {(row["_spool"], row["_seq"], row["_row"]) for row in rows}
    assert len(origins) == len(rows) >= sum(lane["delivered"] for lane in lanes()) >= len(sent)
    assert len({spool for spool, _, _ in origins}) == 4
