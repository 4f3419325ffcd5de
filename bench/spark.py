"""Spark as a contender: a program of `bench.peers` that is built on `peers/spark_query.py`."""

import sys
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import pyspark

from bench.harness import Measurement, Trial
from testbed import maven, spark, tables
from testbed.host import CHECKOUT


def kafka_jars() -> list[Path]:
    artifact = f"org.apache.spark:spark-sql-kafka-0-10_2.13:{metadata.version('pyspark')}"
    bundled = Path(pyspark.__file__).with_name("jars").glob("*.jar")
    names = {jar.name.rpartition("-")[0] for jar in bundled}
    jars = maven.libraries("spark-kafka", artifact).glob("*.jar")
    return sorted(jar for jar in jars if jar.name.rpartition("-")[0] not in names)


def measure(trial: Trial, module: str, *args: object, with_tables: bool = False) -> Measurement:
    """The query's own time and CPU, without the start of Spark, and the JVM's peak memory."""
    paths = [str(CHECKOUT), str(CHECKOUT / "python")]
    env = {**spark.ENV, "PYSPARK_PYTHON": sys.executable, "PYTHONPATH": ":".join(paths)}
    submit, class_path = spark.SUBMIT, ":".join(map(str, kafka_jars()))
    if with_tables:
        kafka = f"org.apache.spark:spark-sql-kafka-0-10_2.13:{tables.SPARK_VERSION}"
        submit, class_path = (
            tables.spark_home() / "bin/spark-submit",
            tables.spark_class_path(kafka),
        )
        env |= {"SPARK_HOME": str(tables.spark_home())}
        env |= {"PYSPARK_PYTHON": str(tables.virtualenv() / "bin/python")}
    command: list[str | Path] = [
        submit,
        *["--master", "local[*]", "--driver-class-path", class_path],
        # The collector with the most throughput for its CPU.
        *["--driver-java-options", "-XX:+UseParallelGC"],
        CHECKOUT / f"bench/peers/{module}.py",
        *map(str, args),
    ]
    return replace(trial, env={**trial.env, **env}).measure_self_timed(command)
