"""A standalone Kafka Connect worker with one sink."""

import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from bench.harness import POLL_S, TIMEOUT_S
from bench.peers.stopwatch import timed
from testbed import wait_until
from testbed.host import LOOPBACK, free_port, unique

TEXT = "org.apache.kafka.connect.storage.StringConverter"


def write_properties(path: str, properties: Mapping[str, object]) -> str:
    Path(path).write_text("".join(f"{key}={value}\n" for key, value in properties.items()))
    return path


def run(
    jars: str,
    brokers: str,
    sink: Mapping[str, object],
    has_begun: Callable[[], bool],
    has_ended: Callable[[], bool],
    more: Mapping[str, object] | None = None,
) -> None:
    """Times it from one to the other, so that the worker's start-up is not counted."""
    worker = {
        "bootstrap.servers": brokers,
        "listeners": f"http://{LOOPBACK}:{free_port()}",
        "key.converter": TEXT,
        "value.converter": TEXT,
        "offset.storage.file.filename": "offsets",
        "plugin.discovery": "service_load",
        "consumer.max.poll.records": 10_000,
        **(more or {}),
    }
    command = [
        # The heap of Kafka's own start script.
        *["java", "-Xms256M", "-Xmx2G", "-XX:+UseParallelGC", "-cp", f"{jars}/*"],
        "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
        "org.apache.kafka.connect.cli.ConnectStandalone",
        write_properties("worker.properties", worker),
        write_properties("sink.properties", {"name": unique("c"), **sink}),
    ]

    def wait_for(holds: Callable[[], bool]) -> None:
        def reached() -> bool:
            if process.poll() is not None:
                sys.exit("the worker ended")
            return holds()

        wait_until(reached, "the sink", TIMEOUT_S, POLL_S)

    with subprocess.Popen(command, stdout=sys.stderr) as process:
        try:
            wait_for(has_begun)
            with timed(process.pid):
                wait_for(has_ended)
        finally:
            process.terminate()
