"""Spark on loopback, as small as it will run. A JVM takes many seconds to start, so share one."""

import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from pyspark import SparkContext
from pyspark.sql import SparkSession

from testbed.host import LOOPBACK, require

# Short runs end before the optimising compiler or a parallel collector repays its cost.
QUICK_JVM = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:-UsePerfData"
ENV = {"SPARK_LOCAL_IP": LOOPBACK, "PYSPARK_PYTHON": sys.executable}
CONF = {
    "spark.driver.host": LOOPBACK,
    "spark.driver.bindAddress": LOOPBACK,
    "spark.driver.memory": "640m",
    "spark.driver.extraJavaOptions": QUICK_JVM,
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.sql.shuffle.partitions": "1",
    "spark.sql.session.timeZone": "UTC",
}


def require_java() -> str:
    return require("java", "install Java 17 or later")


@contextmanager
def local_session(conf: Mapping[str, str] | None = None) -> Iterator[SparkSession]:
    """A session in a JVM of its own, which ends with the block. A process has one at a time."""
    require_java()
    os.environ.update(ENV)
    with tempfile.TemporaryDirectory(prefix="forebay-spark-") as scratch:
        folders = {"spark.local.dir": scratch, "spark.sql.warehouse.dir": f"{scratch}/warehouse"}
        settings = {"spark.master": "local[2]", **CONF, **folders, **(conf or {})}
        session = SparkSession.builder.config(map=dict(settings)).getOrCreate()
        try:
            yield session
        finally:
            session.stop()
            _end_jvm()


def _end_jvm() -> None:
    """PySpark would keep it until this process ends."""
    gateway, SparkContext._gateway, SparkContext._jvm = SparkContext._gateway, None, None
    if gateway is not None:
        gateway.shutdown()
        gateway.proc.stdin.close()
        gateway.proc.wait()
