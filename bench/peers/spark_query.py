"""What the Spark peers share. `bench.spark.measure` starts them with spark-submit."""

import os
from collections.abc import Mapping

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.functions import col, from_json
from pyspark.sql.streaming.readwriter import DataStreamWriter

from bench.columns import FOREBAY_COLUMNS
from bench.peers.stopwatch import timed


def session(more: Mapping[str, str] | None = None) -> SparkSession:
    settings: dict[str, str | int | float | bool | None] = {
        "spark.ui.enabled": False,
        "spark.sql.session.timeZone": "UTC",
        "spark.sql.shuffle.partitions": len(os.sched_getaffinity(0)),
        "spark.sql.parquet.compression.codec": "zstd",
        "spark.log.level": "ERROR",
        **(more or {}),
    }
    spark = SparkSession.builder.config(map=settings).getOrCreate()
    # Spark's first job loads much of it, which a long-lived cluster has behind it.
    spark.range(1000).selectExpr("sum(id)").collect()
    return spark


def kafka_orders(
    spark: SparkSession, brokers: str, topic: str, columns: Mapping[str, str] = FOREBAY_COLUMNS
) -> DataFrame:
    """The topic's JSON orders as a stream of rows."""
    options = {
        "kafka.bootstrap.servers": brokers,
        "subscribe": topic,
        "startingOffsets": "earliest",
        "kafka.max.poll.records": "10000",
    }
    schema = ", ".join(f"{name} {kind}" for name, kind in columns.items())
    records = spark.readStream.format("kafka").options(**options).load()
    return records.select(from_json(col("value").cast("string"), schema).alias("o")).select("o.*")


def run(writer: DataStreamWriter) -> None:
    """Times the query over all that is there, in the largest batches, which cost Spark least."""
    # spark-submit's JVM is this program's parent.
    with timed(os.getppid()):
        query = writer.option("checkpointLocation", "checkpoint").trigger(availableNow=True).start()
        query.awaitTermination()
