"""A topic to a file, timed from its first byte: kafka_connect JARS BROKERS TOPIC FILE BYTES."""

import sys
from pathlib import Path

from bench.peers import connect_worker

if __name__ == "__main__":
    jars, brokers, topic, name, size_bytes = sys.argv[1:]

    def holds(least_bytes: int) -> bool:
        return Path(name).exists() and Path(name).stat().st_size >= least_bytes

    sink = {"connector.class": "FileStreamSink", "topics": topic, "file": name}
    connect_worker.run(jars, brokers, sink, lambda: holds(1), lambda: holds(int(size_bytes)))
