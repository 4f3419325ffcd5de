"""Several nodes as one stream. docs/formats.md describes its offsets.

- Spark does not store the initial offset, and asks for it again after a crash. So that one says
  nothing, and the first stored offset brings the checkpoint's id and where each node began.
- A lane is claimed in `partitions`, which Spark calls only for an offset that it has stored.
"""

import secrets
import time
from collections.abc import Iterator, Sequence
from itertools import pairwise

import pyarrow as pa
from pyspark.sql.datasource import DataSourceStreamReader, InputPartition
from pyspark.sql.pandas.types import to_arrow_schema
from pyspark.sql.streaming.datasource import (
    ReadAllAvailable,
    ReadLimit,
    ReadMaxRows,
    SupportsTriggerAvailableNow,
)
from pyspark.sql.types import StructType

from forebay.spark._node import Json, Node, SourceError
from forebay.spark._options import Options
from forebay.spark._rows import conform, fetch, join_small

_VERSION = 1
# Without a trigger's interval, Spark would ask an idle lane a hundred times a second.
_IDLE_PAUSE_S = 0.1


class StreamReader(DataSourceStreamReader, SupportsTriggerAvailableNow):
    def __init__(self, options: Options, schema: StructType, may_leave_out: bool) -> None:
        self._options, self._may_leave_out = options, may_leave_out
        self._schema = to_arrow_schema(schema, timezone="UTC")
        self._nodes: dict[str, Node] = {}
        self._last_rows: dict[str, int] = {}
        self._turn = 0

    def initialOffset(self) -> Json:
        return {"version": _VERSION, "nodes": {}}

    def getDefaultReadLimit(self) -> ReadLimit:
        most = self._options.max_messages
        return ReadAllAvailable() if most is None else ReadMaxRows(most)

    def prepareForTriggerAvailableNow(self) -> None:
        nodes = self._nodes_of(self.initialOffset())
        self._last_rows = {name: node.describe()["end"]["row"] for name, node in nodes.items()}

    def latestOffset(self, start: Json, limit: ReadLimit) -> Json:
        nodes = self._nodes_of(start)
        checkpoint = start.get("checkpoint") or secrets.token_hex(16)
        left = limit.max_rows if isinstance(limit, ReadMaxRows) else None
        # A node gets an equal part of what those before it left, and they take turns to be first.
        self._turn = (self._turn + 1) % len(nodes)
        names = [*nodes][self._turn :] + [*nodes][: self._turn]
        places = {}
        for index, name in enumerate(names):
            before = start["nodes"].get(name)
            bounds = {
                "start": before and _position(before),
                "max_messages": None if left is None else -(-left // (len(names) - index)),
                "max_row": self._last_rows.get(name),
            }
            offer = nodes[name].ask("offer", caller=self._caller(name, checkpoint), bounds=bounds)
            first = before["first"] if before else offer["start"]["row"]
            places[name] = {"first": first, **_position(offer["end"])}
            if left is not None:
                left -= offer["messages"]
        if places != start["nodes"]:
            places = dict(sorted(places.items()))
            return {"version": _VERSION, "checkpoint": checkpoint, "nodes": places}
        time.sleep(_IDLE_PAUSE_S)
        return start

    def partitions(self, start: Json, end: Json) -> Sequence[InputPartition]:
        partitions = []
        for name, node, place in self._places(end):
            first = start["nodes"][name]["row"] if name in start["nodes"] else place["first"]
            request = {"caller": self._caller(name, end["checkpoint"]), "end": _position(place)}
            node.ask("claim", **request, **{"from": first})
            count = place["row"] - first
            tasks = -(-count // self._options.rows_per_task)
            cuts = [first + count * task // tasks for task in range(tasks)] + [place["row"]]
            for low, high in pairwise(cuts):
                partitions.append(InputPartition((node, {**request, "from": low, "to": high})))
        return partitions

    def read(self, partition: InputPartition) -> Iterator[pa.RecordBatch]:
        batches = fetch(*partition.value)
        return join_small(conform(batch, self._schema, self._may_leave_out) for batch in batches)

    def commit(self, end: Json) -> None:
        for name, node, place in self._places(end):
            node.ask("commit", caller=self._caller(name, end["checkpoint"]), end=_position(place))

    def _caller(self, name: str, checkpoint: str) -> Json:
        return {"node": name, "checkpoint": checkpoint, "replaces": self._options.replaces}

    def _places(self, offset: Json) -> list[tuple[str, Node, Json]]:
        nodes = self._nodes_of(offset)
        return [(name, nodes[name], at) for name, at in offset["nodes"].items() if name in nodes]

    def _nodes_of(self, offset: Json) -> dict[str, Node]:
        """The nodes by their ids, among which must be all those of the offset."""
        if offset.get("version") != _VERSION:
            raise SourceError(
                f"the checkpoint has the offset {offset}, which is from a newer Forebay or from "
                "another source"
            )
        self._nodes = self._nodes or self._identify()
        missing = offset["nodes"].keys() - self._nodes.keys() - self._options.retired
        if missing:
            found = ", ".join(f"{node} is {name}" for name, node in self._nodes.items())
            raise SourceError(
                f"the checkpoint is of another spool: it has read {', '.join(sorted(missing))}, "
                f"and {found}. Add the missing node to `url`, or if it is gone for good, name it "
                "in the option `retiredNodes`"
            )
        return self._nodes

    def _identify(self) -> dict[str, Node]:
        nodes: dict[str, Node] = {}
        for index in range(len(self._options.urls)):
            node = Node(self._options, index)
            twin = nodes.setdefault(node.describe()["node"], node)
            if twin is not node:
                raise SourceError(
                    f"{twin} and {node} are the same spool; list each node once, and if one data "
                    "folder is a copy of the other, run `forebay spool fork` on it"
                )
        return nodes


def _position(place: Json) -> Json:
    return {"row": place["row"], "stamp": place["stamp"]}
