"""The keyed tables and the lakes that a release wrote go on in every later one.

`scripts/python tests/test_released_lakes.py NAME` adds this version's archive to `released/lakes`.
An archive that is there is never made again. Its key is a dummy.
"""

import fcntl
import subprocess
import sys
import tarfile
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from testbed.feed import deliver
from testbed.forebay import Forebay, find_binary
from testbed.iceberg import Catalog
from testbed.postgres import Postgres
from testbed.services.iceberg import IcebergService
from testbed.services.pool import private_service
from testbed.services.postgres import find_programs
from testbed.tables import Table

ARCHIVES = Path(__file__).with_name("released") / "lakes"
#: Iceberg's files hold their full paths, so a link of this name leads to them.
WAREHOUSE = Path("/tmp/forebay-released-warehouse")
CONFIG = """
[connections.db]
type = "postgres"
url = { env = "DATABASE_URL" }

[connections.lake]
type = "iceberg"
url = { env = "CATALOG_URL" }

[consumers.c]
from = "file:in.jsonl"
mode = "payload"
key = ["id"]
version = "v"
delete_when = "n < 0"
to = [
  "db:keyed",
  "delta:keyed",
  "lake:released.keyed",
  { address = "delta:history", key = [] },
  { address = "lake:released.history", key = [] },
  { address = "changelog:log/{id}", key = [] },
]
"""


def changes(*rows):
    return [dict(zip(["id", "v", "n"], row, strict=True)) for row in rows]


BATCHES = [changes((1, 1, 10), (2, 1, 20), (3, 1, 30)), changes((1, 5, 11), (2, 5, -1))]


@contextmanager
def catalog_of(node):
    folder = node.dir / "iceberg"
    folder.mkdir(exist_ok=True)
    service = IcebergService(node.dir / "catalog")
    service.properties["uri"] = f"jdbc:sqlite:{folder}/catalog.db"
    service.properties["warehouse"] = f"file://{WAREHOUSE}"
    with WAREHOUSE.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        WAREHOUSE.unlink(missing_ok=True)
        WAREHOUSE.symlink_to(folder)
        try:
            service.start()
            with closing(Catalog(service.settings)) as catalog:
                node.env["CATALOG_URL"] = catalog.url
                yield catalog
        finally:
            service.destroy()
            WAREHOUSE.unlink()


def make(name):
    with (
        tempfile.TemporaryDirectory() as scratch,
        closing(Forebay(find_binary(), Path(scratch) / "node")) as node,
        private_service("postgres") as service,
    ):
        url = node.env["DATABASE_URL"] = Postgres(service.settings).url
        node.config(CONFIG)
        with catalog_of(node):
            for rows in BATCHES:
                deliver(node, rows)
        dump = [find_programs() / "pg_dump", "--inserts", "--no-owner", url]
        lines = subprocess.check_output(dump, text=True).splitlines()
        node.write("dump.sql", "\n".join(it for it in lines if not it.startswith(("--", "\\"))))
        for reserve in node.dir.rglob("reserve"):
            reserve.unlink()
        ARCHIVES.mkdir(exist_ok=True)
        stored = ["forebay.toml", "forebay.key", "forebay-data", "dump.sql"]
        with tarfile.open(ARCHIVES / f"{name}.tar.gz", "x:gz") as archive:
            for part in [*stored, "keyed", "history", "log", "iceberg"]:
                archive.add(node.dir / part, part)


@pytest.mark.parametrize("archive", sorted(ARCHIVES.glob("*.tar.gz")), ids=lambda path: path.name)
def test_tables_go_on_and_remember_versions_and_deletes(
    request, forebay, tools, private_postgres, archive
):
    request.getfixturevalue("catalog")  # For its skip, where the catalog cannot run.
    with tarfile.open(archive) as stored:
        stored.extractall(forebay.dir, filter="data")
    private_postgres.query((forebay.dir / "dump.sql").read_text())
    forebay.env["DATABASE_URL"] = private_postgres.url
    later = changes((1, 4, 99), (2, 4, 99), (3, 6, 31), (4, 1, 40))

    def values(rows):
        return sorted((row["id"], row["v"], row["n"]) for row in rows)

    with catalog_of(forebay) as catalog:
        assert deliver(forebay, later)["stale"] == 2

        def lakes(name):
            delta = Table.delta(tools, forebay.dir / name)
            return [delta.rows("duckdb"), Table.iceberg(tools, catalog, f"released.{name}").rows()]

        for rows in [private_postgres.query("TABLE keyed"), *lakes("keyed")]:
            assert values(rows) == [(1, 5, 11), (3, 6, 31), (4, 1, 40)]
        for rows in [forebay.rows("log"), *lakes("history")]:
            assert values(rows) == values([*BATCHES[0], *BATCHES[1], *later])


if __name__ == "__main__":
    make(sys.argv[1])
