"""Writes micro-batches to a change log, by the commit record that docs/formats.md describes."""

import json
import os
import shutil
from datetime import datetime, timezone
from pathlib import Path

import pyarrow.parquet as pq
from pyspark.sql import DataFrame, Observation
from pyspark.sql import functions as F

from forebay.spark._node import Json

_VERSION = 1
_VERSION_KEY = "forebay.format"


def write_durably(path: Path, content: object) -> None:
    partial = path.with_suffix(".tmp")
    partial.write_text(json.dumps(content))
    _sync(partial)
    partial.replace(path)
    _sync(path.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class ChangeLog:
    """Spark repeats a micro-batch under its number, and the head says whether it is in already."""

    def __init__(self, folder: Path, stream: str) -> None:
        """`stream` is `SPOOL-LANE`, and one checkpoint's alone."""
        self._folder, self._stream = folder, stream
        self._home = folder / "_forebay" / stream
        self._home.mkdir(parents=True, exist_ok=True)
        _sync(self._home.parent)
        self._writer = os.urandom(8).hex()
        self.last_batch = 0
        if (self._home / "head").exists():
            self._publish(json.loads((self._home / "head").read_text()))
        for leftover in self._home.glob("batch-*"):
            shutil.rmtree(leftover, ignore_errors=True)
        for leftover in self._home.glob("*.staged"):
            leftover.unlink()

    def write(self, rows: DataFrame, batch: int) -> None:
        """`batch` counts from 1."""
        if batch <= self.last_batch:
            # Spark's state is stored only when the rows are read.
            rows.write.format("noop").mode("append").save()
            return
        # Under a name of this writer's, since an earlier driver's tasks may still be running.
        stage, counted = self._home / f"batch-{batch}-{self._writer}", Observation()
        # Spark's writer cannot label a file, so the format's version goes on the first column.
        first, *others = (rows[number] for number in range(len(rows.columns)))
        rows = rows.select(first.alias(rows.columns[0], metadata={_VERSION_KEY: _VERSION}), *others)
        rows.observe(counted, F.count(F.lit(1)).alias("rows")).write.parquet(f"file://{stage}")
        counts = {file: pq.read_metadata(file).num_rows for file in stage.glob("part-*.parquet")}
        if sum(counts.values()) != counted.get["rows"]:
            raise OSError(
                f"executors wrote {counted.get['rows']} rows to {stage}, and this machine sees "
                f"{sum(counts.values())}; mount the change log's folder at the same path on all"
            )
        self._commit(sorted(file for file, count in counts.items() if count), batch)
        shutil.rmtree(stage, ignore_errors=True)

    def _commit(self, files: list[Path], batch: int) -> None:
        if not files:
            return
        mark = f"{self._stream}-{batch:012}-0-00000000"
        time = datetime.now(timezone.utc).strftime("%Y%m%dT%H%M%S%f")[:-3] + "Z"
        moves = []
        for part, file in enumerate(files):
            staged = file.rename(self._home / f"{self._writer}-{batch}-{part}.staged")
            _sync(staged)
            name = f"{time}_{mark}_{part}.parquet"
            moves.append({"staged": str(staged.relative_to(self._folder)), "name": name})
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
        self.last_batch = int(head["mark"].split("-")[2])
