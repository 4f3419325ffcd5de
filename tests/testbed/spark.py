"""Spark on loopback, as small as it will run. A JVM takes many seconds to start, so share one."""

import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pyspark
from pyspark import SparkContext
from pyspark.sql import SparkSession

from testbed.host import LOOPBACK, cached, free_port, is_listening, require
from testbed.services.base import Service
from testbed.waiting import wait_until


def _link_home(folder: Path) -> None:
    """Spark without its zipped Python, which every worker would compile anew, taking seconds."""
    folder.mkdir()
    for part in ["bin", "jars"]:
        (folder / part).symlink_to(Path(pyspark.__file__).with_name(part))


HOME = cached("spark-home", "jars/spark-core*", _link_home)
SUBMIT = HOME / "bin/spark-submit"

# Short runs end before the optimising compiler or a parallel collector repays its cost.
QUICK_JVM = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:-UsePerfData"
ENV = {
    "SPARK_HOME": str(HOME),
    "SPARK_LOCAL_IP": LOOPBACK,
    "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    "PYSPARK_PYTHON": str(Path(__file__).with_name("spark_python.py")),
}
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


def jvms_below(pid: int, main_class: str) -> list[psutil.Process]:
    """The live JVMs that descend from this process and run this class."""
    found = []
    for process in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            words = process.cmdline()
            if words and words[0].endswith("java") and any(w.endswith(main_class) for w in words):
                found.append(process)
    return found


class StandaloneCluster(Service):
    """A master and two workers of one core each. Their Python lacks the `forebay` package."""

    name = "spark"
    WORKERS = 2
    #: What a query needs, beside `CONF`, to fit.
    conf = {"spark.executor.memory": "512m", "spark.executor.extraJavaOptions": QUICK_JVM}

    def prepare(self) -> dict[str, str]:
        require_java()
        self._port = free_port()
        return {"MASTER": f"spark://{LOOPBACK}:{self._port}"}

    def launch(self) -> None:
        self._daemon("master.Master", "--port", str(self._port))
        wait_until(lambda: self._has_failed() or is_listening(self._port), "the master to listen")
        for number in range(self.WORKERS):
            options = ["--cores", "1", "--memory", "512m", "--work-dir", f"worker{number}"]
            self._daemon("worker.Worker", *options, self.settings["MASTER"])

    def is_ready(self) -> bool:
        return self.log.read_text(errors="replace").count("Registering worker") >= self.WORKERS

    def executors(self) -> list[psutil.Process]:
        workers = self.processes[1:]
        return [jvm for worker in workers for jvm in jvms_below(worker.pid, "ExecutorBackend")]

    def _has_failed(self) -> bool:
        return any(process.poll() is not None for process in self.processes)

    def _daemon(self, role: str, *options: str) -> None:
        env = {
            **ENV,
            "PYTHONPATH": "",
            "SPARK_DAEMON_MEMORY": "128m",
            "SPARK_DAEMON_JAVA_OPTS": f"{QUICK_JVM} -Dspark.master.rest.enabled=false",
            "SPARK_LOCAL_DIRS": str(self.folder),
        }
        place = ["--host", LOOPBACK, "--webui-port", str(free_port())]
        main_class = f"org.apache.spark.deploy.{role}"
        self.spawn([HOME / "bin/spark-class", main_class, *place, *options], env)
