"""Writes micro-batches to a change log, by the commit record that docs/formats.md describes."""

import json
import os
from collections.abc import Iterable, Iterator
from datetime import datetime, timezone
from functools import partial
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import DataFrame

from forebay.spark._node import Json

_VERSION = 1
_SHARE_IT = "mount the change log's folder at the same path on Forebay's machine and all executors"


def write_durably(path: Path, content: object) -> None:
    draft = path.with_suffix(".tmp")
    draft.write_text(json.dumps(content))
    _sync(draft)
    draft.replace(path)
    _sync(path.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _stage(home: Path, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """A task's rows as one file. Spark's own writer would show it as `*.parquet` too early."""
    filled = (batch for batch in batches if batch.num_rows)
    first = next(filled, None)
    if first is None:
        return
    if not home.is_dir():
        raise OSError(f"an executor does not see {home}; {_SHARE_IT}")
    file = home / f"{os.urandom(8).hex()}.staged"
    with pq.ParquetWriter(file, first.schema, compression="zstd", store_schema=False) as writer:
        writer.add_key_value_metadata({"forebay.format": str(_VERSION)})
        for batch in chain([first], filled):
            writer.write_batch(batch)
    _sync(file)
    yield pa.record_batch({"name": [file.name]})


class ChangeLog:
    """Spark repeats a micro-batch under its number, and the head says whether it is in already."""

    def __init__(self, folder: Path, stream: str) -> None:
        """`stream` is `SPOOL-LANE`, and one checkpoint's alone."""
        self._folder, self._stream = folder, stream
        self._home = folder / "_forebay" / stream
        self._home.mkdir(parents=True, exist_ok=True)
        _sync(self._home.parent)
        self._writer = os.urandom(8).hex()
        self._last_batch = 0
        if (self._home / "head").exists():
            self._publish(json.loads((self._home / "head").read_text()))
        for leftover in self._home.glob("*.staged"):
            leftover.unlink()

    def write(self, rows: DataFrame, batch: int) -> None:
        """`batch` counts from 1."""
        if batch <= self._last_batch:
            # Spark's state is stored only when the rows are read.
            rows.write.format("noop").mode("append").save()
            return
        files = rows.mapInArrow(partial(_stage, self._home), "name string").collect()
        if files:
            self._commit([self._home / file["name"] for file in files], batch)

    def _commit(self, files: list[Path], batch: int) -> None:
        mark = f"{self._stream}-{batch:012}-0-00000000"
        time = datetime.now(timezone.utc).strftime("%Y%m%dT%H%M%S%f")[:-3] + "Z"
        moves = []
        for part, file in enumerate(files):
            if not file.exists():
                raise OSError(f"this machine does not see {file}; {_SHARE_IT}")
            name = f"{time}_{mark}_{part}.parquet"
            moves.append({"staged": str(file.relative_to(self._folder)), "name": name})
        _sync(self._home)
        head = {"version": _VERSION, "writer": self._writer, "mark": mark, "files": moves}
        write_durably(self._home / "head", head)
        self._publish(head)

    def _publish(self, head: Json) -> None:
        if head["version"] > _VERSION:
            raise OSError(f"{self._home / 'head'} is from a newer Forebay; upgrade this one")
        for move in head["files"]:
            if (self._folder / move["staged"]).exists():
                (self._folder / move["staged"]).rename(self._folder / move["name"])
        _sync(self._folder)
        self._last_batch = int(head["mark"].split("-")[2])
