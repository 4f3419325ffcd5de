"""The query of a consumer with `engine`. Forebay carries this package, and submits `main`."""

import json
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path

from pyspark.sql import Column, DataFrame, SparkSession, Window
from pyspark.sql import functions as F

from forebay.spark._changelog import ChangeLog, write_durably
from forebay.spark._node import Json, Node, SourceError
from forebay.spark._options import Options
from forebay.spark._source import quoted, read

_VERSION = 1
# So that a window is never taken for a message, or for one of the embedded engine's.
_FIRST_WINDOW_SEQ = 1 << 62
_DEFAULTS = {
    "spark.log.level": "WARN",
    "spark.sql.parquet.compression.codec": "zstd",
    "spark.ui.showConsoleProgress": "false",
}
# Without these, Spark would wrap a sum around or write other types than the embedded engine.
_FIXED = {
    "spark.sql.ansi.enabled": "true",
    "spark.sql.session.timeZone": "UTC",
    "spark.sql.parquet.outputTimestampType": "TIMESTAMP_MICROS",
    "spark.sql.parquet.datetimeRebaseModeInWrite": "CORRECTED",
    "spark.sql.streaming.multipleWatermarkPolicy": "min",
    "spark.sql.streaming.noDataMicroBatches.enabled": "true",
}
_FUNCTIONS: dict[str, Callable[[Column], Column]] = {
    "count": F.count,
    "sum": F.sum,
    "min": F.min,
    "max": F.max,
    "avg": F.avg,
}


def main() -> None:
    try:
        _run(json.loads(os.environ.pop("FOREBAY_SPARK_QUERY")))
    except Exception as error:
        print(f"forebay failure: {_summary(error)}", flush=True)
        raise
    sys.exit("the query was stopped")


def _run(query: Json) -> None:
    source = {name: str(value) for name, value in query["source"].items() if value is not None}
    urls = query["urls"]
    lane, *others = (Node(Options({**source, "url": url}), 0).describe() for url in urls)
    if any(other["watermark"] != lane["watermark"] for other in others):
        raise SourceError(f"the nodes {urls} have different watermarks; give them the same config")
    folder, window = Path(query["folder"]), query["window"]
    home = folder / "_forebay" / f"spark-{lane['node']}"
    time_column = lane["watermark"] and lane["watermark"]["column"]
    nodes = [other["node"] for other in others] or None
    query_id = _remember(home, {"window": window, "time": window and time_column, "nodes": nodes})
    spool = lane["node"].split("-")[0]
    log = ChangeLog(folder, f"{spool}-{query_id}")
    _require_checkpoint(home, log.last_batch)

    def write(rows: DataFrame, number: int) -> None:
        log.write(_numbered(rows, window, spool, number) if window else rows, number + 1)

    conf = {**_DEFAULTS, **query["conf"], **_FIXED}
    spark = SparkSession.builder.appName(query["name"]).config(map=conf).getOrCreate()
    # A stream for each node, so that the watermark is that of the node which is furthest behind.
    rows, *more = (read(spark, url=url, **source) for url in urls)
    for other in more:
        rows = rows.unionByName(other, allowMissingColumns=True)
    if window:
        rows = _windows(rows, time_column, window)
    writer = rows.writeStream.outputMode("append").foreachBatch(write)
    writer.option("checkpointLocation", f"file://{home}/checkpoint").start().awaitTermination()


def _remember(home: Path, definition: Json) -> str:
    """The id of the query whose checkpoint is there. Spark would mix two definitions' windows."""
    file = home / "query.json"
    if not file.exists():
        home.mkdir(parents=True, exist_ok=True)
        write_durably(file, {"version": _VERSION, "id": os.urandom(4).hex(), **definition})
    stored = json.loads(file.read_text())
    if stored["version"] > _VERSION:
        raise SourceError(f"{file} is from a newer Forebay; upgrade this one")
    if any(stored.get(key) != value for key, value in definition.items()):
        raise SourceError(
            f"the checkpoint in {home} is of another `window`, watermark column or `nodes`; put "
            "that back, or give up its open windows by removing the folder"
        )
    return str(stored["id"])


def _require_checkpoint(home: Path, written_batches: int) -> None:
    """Otherwise Spark would number new micro-batches as written ones, and they would be skipped."""
    names = (file.name for file in home.glob("checkpoint/offsets/*"))
    if max((int(name) + 1 for name in names if name.isdigit()), default=0) < written_batches:
        raise SourceError(
            f"the checkpoint in {home} is missing or older than the change log; put it back, or "
            "give up its open windows by removing that whole folder"
        )


def _windows(rows: DataFrame, time_column: str, window: Json) -> DataFrame:
    """Inside, columns are named by their place, so that no user's name can clash with Spark's."""
    shape, aggregates = window["shape"], window["aggregates"]
    keys = [f"key{index}" for index in range(len(window["by"]))]
    values = [f"value{index}" for index in range(len(aggregates))]

    def unmarked(name: str | None, alias: str) -> Column:
        # A copy of the time column must not pass for a second event time.
        return (F.lit(1) if name is None else F.col(quoted(name))).alias(alias, metadata={})

    inputs = rows.select(
        F.col(quoted(time_column)).alias("time"),
        # Always false, but no constant: Spark has no sessions without a key.
        F.col("_seq").isNull().alias("all"),
        *map(unmarked, window["by"], keys),
        *map(unmarked, [aggregate["column"] for aggregate in aggregates], values),
    )
    spans = {name: f"{millis} milliseconds" for name, millis in shape.items()}
    if "gap_ms" in spans:
        bounds = F.session_window("time", spans["gap_ms"])
    else:
        bounds = F.window("time", spans["size_ms"], spans["slide_ms"])
    results = [
        _FUNCTIONS[aggregate["function"]](F.col(value)).alias(f"{value}_result")
        for aggregate, value in zip(aggregates, values, strict=True)
    ]
    grouped = inputs.groupBy(bounds.alias("bounds"), *(keys or ["all"])).agg(*results)
    names = ["window_start", "window_end", *window["by"], *(each["name"] for each in aggregates)]
    columns = ["bounds.start", "bounds.end", *keys, *(f"{value}_result" for value in values)]
    return grouped.select(*columns).toDF(*names)


def _numbered(rows: DataFrame, window: Json, spool: str, number: int) -> DataFrame:
    """A micro-batch's windows in one order and one file, with the columns that end every row."""
    order = Window.orderBy("window_end", "window_start", *map(quoted, window["by"]))
    return rows.select(
        "*",
        F.lit(spool).alias("_spool"),
        F.lit(_FIRST_WINDOW_SEQ + number).cast("bigint").alias("_seq"),
        (F.row_number().over(order) - 1).alias("_row"),
    )


def _summary(error: Exception) -> str:
    """The cause, out of what may be pages of Python's and Java's stacks."""
    text = str(error).strip()
    causes = re.findall(
        r"^(?:[\w.]+\.)?(?:SourceError|OSError|ModuleNotFoundError): (.+)", text, re.M
    )
    causes = causes or re.findall(r"(?:Caused by|^): [\w.$]+: (.+)", text, re.M)
    return str(causes[-1] if causes else text.partition("\n")[0] or repr(error))[:1000]
