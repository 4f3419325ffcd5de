"""A node with a `spark:` lane, and a stand-in for Spark that reads it with no JVM."""

import json
from collections.abc import Iterable
from typing import Any

import pyarrow as pa
from pyspark import cloudpickle
from pyspark.sql.datasource import CaseInsensitiveDict

from forebay.spark import ForebayDataSource
from testbed.forebay import Forebay, Json, Running
from testbed.host import LOOPBACK, free_port
from testbed.waiting import wait_until

LANE_TOKEN = "lane-token"
SERVER_TOKEN = "server-token"


class LaneNode:
    """The consumer `c` delivers the files in `in` to `spark:rows`."""

    def __init__(self, forebay: Forebay, lane: Json | None = None, **keys: Any) -> None:
        self.forebay, self.port = forebay, free_port()
        self.url = f"http://{LOOPBACK}:{self.port}"
        self.options = {"url": self.url, "token": LANE_TOKEN, "consumer": "c", "lane": "rows"}
        self.server: Json = {"listen": f"{LOOPBACK}:{self.port}", "token": SERVER_TOKEN}
        self.sent = 0
        (forebay.dir / "in").mkdir()
        self.configure(lane, **keys)

    def configure(self, lane: Json | None = None, **keys: Any) -> None:
        target = {"address": "spark:rows", "token": LANE_TOKEN, **(lane or {})}
        self.forebay.config(
            server=self.server,
            consumers={"c": {"from": "file:in", "mode": "payload", "to": [target], **keys}},
        )

    def start(self) -> Running:
        self.running = self.forebay.start()
        self.running.wait_for_log("ready, with")
        return self.running

    def write(self, documents: Iterable[object]) -> None:
        lines = [json.dumps(document) + "\n" for document in documents]
        self.forebay.write(f"in/{self.sent:09}.jsonl", "".join(lines))
        self.sent += len(lines)

    def send(self, documents: Iterable[object]) -> None:
        """Returns once they are rows in the lane, or dead letters."""
        self.write(documents)
        self.forebay.wait_for("c", accepted=self.sent)
        self.wait_until_held()

    def wait_until_held(self) -> None:
        def is_held() -> bool:
            lane = self.forebay.lane("c")
            return bool(lane["pending"] == lane["held"])

        wait_until(is_held, "the lane to hold every message")


class Query:
    """Calls the data source in the order that Spark does, and pickles what Spark pickles."""

    def __init__(self, options: dict[str, str], offsets: list[Json] | None = None) -> None:
        source = ForebayDataSource(CaseInsensitiveDict(options))
        self.schema = source.schema()
        self.reader: Any = source.streamReader(self.schema)
        #: The checkpoint: where each micro-batch ends.
        self.offsets = list(offsets or [])

    def plan(self) -> bool:
        """Store the next micro-batch's end, if there is one, and commit the one before."""
        start = self._end_of(len(self.offsets) - 1)
        end = self.reader.latestOffset(start, self.reader.getDefaultReadLimit())
        if json.dumps(end) == json.dumps(start):
            return False
        self.offsets.append(json.loads(json.dumps(end)))
        if len(self.offsets) > 1:
            self.reader.commit(start)
        return True

    def partitions(self, batch: int = -1) -> list[Any]:
        batch %= len(self.offsets)
        return list(self.reader.partitions(self._end_of(batch - 1), self._end_of(batch)))

    def batches(self, partition: object) -> list[pa.RecordBatch]:
        copy = cloudpickle.dumps((self.reader, partition))  # type: ignore[no-untyped-call]
        reader, partition = cloudpickle.loads(copy)
        return list(reader.read(partition))

    def rows(self, batch: int = -1) -> list[Json]:
        batches = (each for part in self.partitions(batch) for each in self.batches(part))
        return [row for each in batches for row in each.to_pylist()]

    def drain(self) -> list[Json]:
        rows = []
        while self.plan():
            rows += self.rows()
        return rows

    def _end_of(self, batch: int) -> Json:
        return self.offsets[batch] if batch >= 0 else dict(self.reader.initialOffset())
