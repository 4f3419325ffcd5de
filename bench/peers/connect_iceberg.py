"""A topic to an Iceberg table with Apache's sink, timed from its first data file.

connect_iceberg JARS BROKERS TOPIC CONTROL_TOPIC CATALOG TABLE FOLDER ROWS
"""

import json
import sys
from contextlib import suppress
from pathlib import Path

from bench.kafka import PARTITIONS
from bench.peers import connect_worker

if __name__ == "__main__":
    jars, brokers, topic, control, catalog, table, folder, rows = sys.argv[1:]

    def has_all_rows() -> bool:
        # The newest may be half written.
        with suppress(ValueError):
            snapshots = json.loads(max(Path(folder).glob("metadata/*.json")).read_text())[
                "snapshots"
            ]
            return any(it["summary"]["total-records"] == rows for it in snapshots)
        return False

    sink = {
        "connector.class": "org.apache.iceberg.connect.IcebergSinkConnector",
        "topics": topic,
        "tasks.max": PARTITIONS,
        "value.converter": "org.apache.kafka.connect.json.JsonConverter",
        "value.converter.schemas.enable": "false",
        "iceberg.tables": table,
        "iceberg.catalog.type": "rest",
        "iceberg.catalog.uri": catalog,
        "iceberg.kafka.bootstrap.servers": brokers,
        "iceberg.control.topic": control,
        # With the default of five minutes, the wait for the last commit would be most of the time.
        "iceberg.control.commit.interval-ms": 1000,
        "iceberg.control.commit.timeout-ms": 3000,
    }
    # A task that has read the whole topic hears of a commit only this often.
    worker = {"offset.flush.interval.ms": 250}
    connect_worker.run(jars, brokers, sink, Path(folder, "data").exists, has_all_rows, worker)
