"""Delta and Iceberg tables, and the programs of their makers that read and change them."""

import os
import pickle
import subprocess
import sys
import textwrap
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from testbed import maven
from testbed.host import CHECKOUT, LOOPBACK, cached, unique
from testbed.iceberg import Catalog
from testbed.services.iceberg import VERSION as ICEBERG_VERSION

REQUIREMENTS = CHECKOUT / "tests/requirements-tables.txt"
SPARK_VERSION = "4.1.4"
SPARK_LIBRARIES = [
    f"org.apache.iceberg:iceberg-spark-runtime-4.1_2.13:{ICEBERG_VERSION}",
    "io.delta:delta-spark_4.1_2.13:4.4.1",
]
Rows = list[dict[str, Any]]


def virtualenv() -> Path:
    def install(folder: Path) -> None:
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        options = ["--quiet", "--no-compile", "--requirement", str(REQUIREMENTS)]
        subprocess.run([folder / "bin/pip", "install", *options], check=True)

    return cached(f"tables-{zlib.crc32(REQUIREMENTS.read_bytes()):08x}", "bin/python", install)


def spark_home() -> Path:
    return next(virtualenv().glob("lib/python*/site-packages/pyspark"))


def spark_class_path(*more: str) -> str:
    """The formats' jars, without those that Spark has itself."""
    bundled = {jar.name.rpartition("-")[0] for jar in spark_home().glob("jars/*.jar")}
    jars = maven.libraries("spark-tables", *SPARK_LIBRARIES, *more).glob("*.jar")
    return ":".join(sorted(str(it) for it in jars if it.name.rpartition("-")[0] not in bundled))


class Tools:
    """`tests/programs/table_tools.py` in a process that lasts, since Spark is slow to start."""

    def __init__(self, folder: Path) -> None:
        python = virtualenv() / "bin/python"
        env = os.environ | {
            "PYTHONPATH": "",
            "SPARK_HOME": str(spark_home()),
            "SPARK_LOCAL_IP": LOOPBACK,
            "PYSPARK_PYTHON": str(python),
            "TABLE_JARS": spark_class_path(),
            "LC_ALL": "C.UTF-8",
            "TZ": "UTC",
        }
        command = [python, CHECKOUT / "tests/programs/table_tools.py"]
        pipe = subprocess.PIPE
        with (folder / "tools.log").open("wb") as log:
            self._process = subprocess.Popen(
                command, cwd=folder, env=env, stdin=pipe, stdout=pipe, stderr=log
            )

    def run(self, code: str, **names: object) -> Any:
        """Run Python there, and return the value of its last line."""
        assert self._process.stdin and self._process.stdout
        pickle.dump((textwrap.dedent(code), names), self._process.stdin)
        self._process.stdin.flush()
        result, failure = pickle.load(self._process.stdout)
        if failure:
            raise ToolError(failure)
        return result

    def close(self) -> None:
        self._process.communicate()


class ToolError(Exception):
    pass


@dataclass
class Table:
    tools: Tools
    #: "delta" or "iceberg".
    format: str
    #: What Forebay's config needs.
    target: dict[str, Any]
    connections: dict[str, Any]
    #: What the tools need.
    place: dict[str, Any]
    folder: Path = field(default_factory=Path)

    @classmethod
    def delta(cls, tools: Tools, folder: Path) -> "Table":
        place = {"format": "delta", "path": str(folder)}
        return cls(tools, "delta", {"address": f"delta:{folder}"}, {}, place, folder)

    @classmethod
    def iceberg(cls, tools: Tools, catalog: Catalog, name: str | None = None) -> "Table":
        name = name or f"{unique('n')}.t"
        place = {"format": "iceberg", "url": catalog.url, "name": name}
        connections = {"lake": catalog.connection()}
        target = {"address": f"lake:{name}"}
        return cls(tools, "iceberg", target, connections, place, catalog.folder_of(name))

    @property
    def address(self) -> str:
        return str(self.target["address"])

    def run(self, code: str, **names: object) -> Any:
        """As `Tools.run`, with this table as `t`."""
        return self.tools.run(
            f"t = Table(**place)\n{textwrap.dedent(code)}", place=self.place, **names
        )

    def rows(self, reader: str = "python", where: str = "") -> Rows:
        """As `python` (deltalake or pyiceberg), `duckdb` or `spark` reads them, by `id`."""
        rows: Rows = self.run(f"t.{reader}_rows(where)", where=where)
        return sorted(rows, key=lambda row: row.get("id") or 0)

    def ids(self) -> list[int]:
        return [row["id"] for row in self.rows()]

    def sql(self, statement: str) -> Rows:
        """Run Spark SQL, in which `{t}` stands for the table."""
        rows: Rows = self.run("t.sql(statement)", statement=statement)
        return rows

    def live_files(self) -> set[str]:
        return {Path(it).name for it in self.run("t.files()")}

    def stored_files(self) -> set[str]:
        folder = self.folder / "data" if self.format == "iceberg" else self.folder
        return {it.name for it in folder.glob("*.parquet")}
