"""A topic to a file with a standalone Connect worker: kafka_connect JARS BROKERS TOPIC FILE BYTES.

The clock starts at the file's first byte, so the worker's start-up is not counted.
"""

import subprocess
import sys
from pathlib import Path

from bench.harness import POLL_S, TIMEOUT_S
from bench.peers.stopwatch import timed
from testbed import wait_until
from testbed.host import LOOPBACK, free_port, unique


def write_properties(path: str, properties: dict[str, object]) -> str:
    Path(path).write_text("".join(f"{key}={value}\n" for key, value in properties.items()))
    return path


def main(jars: str, brokers: str, topic: str, file: Path, size_bytes: int) -> None:
    text = "org.apache.kafka.connect.storage.StringConverter"
    worker = {
        "bootstrap.servers": brokers,
        "listeners": f"http://{LOOPBACK}:{free_port()}",
        "key.converter": text,
        "value.converter": text,
        "offset.storage.file.filename": "offsets",
        "plugin.discovery": "service_load",
        "consumer.max.poll.records": 10_000,
    }
    sink = {"name": unique("c"), "connector.class": "FileStreamSink", "topics": topic, "file": file}
    command = [
        # The heap of Kafka's own start script.
        *["java", "-Xms256M", "-Xmx2G", "-XX:+UseParallelGC", "-cp", f"{jars}/*"],
        "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
        "org.apache.kafka.connect.cli.ConnectStandalone",
        write_properties("worker.properties", worker),
        write_properties("sink.properties", sink),
    ]

    def wait_for(least_bytes: int) -> None:
        def reached() -> bool:
            if process.poll() is not None:
                sys.exit("the worker ended")
            return file.exists() and file.stat().st_size >= least_bytes

        wait_until(reached, "the file", TIMEOUT_S, POLL_S)

    with subprocess.Popen(command, stdout=sys.stderr) as process:
        try:
            wait_for(1)
            with timed(process.pid):
                wait_for(size_bytes)
        finally:
            process.terminate()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], sys.argv[3], Path(sys.argv[4]), int(sys.argv[5]))
