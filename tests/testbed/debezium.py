"""Debezium's Postgres connector from Maven, in a standalone Kafka Connect worker."""

from collections.abc import Mapping
from pathlib import Path
from urllib.parse import urlsplit

from testbed.host import LOOPBACK, free_port
from testbed.maven import LOGGER, libraries
from testbed.services.base import Service, java

VERSION = "3.7.1.Final"
CONNECT = [f"org.apache.kafka:connect-{part}:4.3.1" for part in ["runtime", "json"]]
JSON = "org.apache.kafka.connect.json.JsonConverter"
#: What docs/mirror.md asks for, and explains.
LOSSLESS = {
    "skipped.operations": "none",
    "publish.via.partition.root": "true",
    "value.converter": JSON,
    "value.converter.replace.null.with.default": "false",
}

MAIN = "org.apache.kafka.connect.cli.ConnectStandalone"

Properties = Mapping[str, object]


def connect_standalone() -> list[str]:
    """The command of a worker that has the connector. It takes the files of their properties."""
    connector = f"io.debezium:debezium-connector-postgres:{VERSION}"
    jars = libraries("debezium", *CONNECT, connector, LOGGER)
    return [*java("512m"), "-cp", f"{jars}/*", MAIN]


def postgres_connector(url: str, prefix: str) -> Properties:
    """What a connector needs, and no more. Its topics are `PREFIX.SCHEMA.TABLE`."""
    database = urlsplit(url)
    return {
        "name": prefix,
        "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
        "database.hostname": database.hostname,
        "database.port": database.port,
        "database.user": database.username,
        "database.password": database.password,
        "database.dbname": database.path.removeprefix("/"),
        "plugin.name": "pgoutput",
        "slot.name": prefix,
        "topic.prefix": prefix,
        "topic.creation.default.replication.factor": 1,
        "topic.creation.default.partitions": 1,
    }


class Debezium(Service):
    name = "debezium"

    def __init__(self, folder: Path, brokers: str, connector: Properties) -> None:
        super().__init__(folder)
        self.brokers, self.connector = brokers, connector

    def prepare(self) -> dict[str, str]:
        self.command = connect_standalone()
        url = f"http://{LOOPBACK}:{free_port()}"
        worker = {
            "bootstrap.servers": self.brokers,
            "listeners": url,
            "key.converter": JSON,
            "value.converter": JSON,
            "offset.storage.file.filename": "offsets",
            "plugin.discovery": "service_load",
        }
        self.files = [self._write("worker", worker), self._write("connector", self.connector)]
        return {"URL": url}

    def _write(self, name: str, properties: Properties) -> Path:
        path = self.folder / f"{name}.properties"
        path.write_text("".join(f"{key}={value}\n" for key, value in properties.items()))
        return path

    def launch(self) -> None:
        self.log.touch()
        self.log_start = self.log.stat().st_size
        self.spawn([*self.command, *self.files])

    def is_ready(self) -> bool:
        """Whether the connector has taken its snapshot and follows the log."""
        log = self.log.read_bytes()[self.log_start :].decode(errors="replace")
        if "Task threw an uncaught and unrecoverable exception" in log:
            raise RuntimeError(f"the connector failed:\n{log[-4000:]}")
        return "Processing messages" in log
