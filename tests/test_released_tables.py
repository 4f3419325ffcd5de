"""A lane that 0.1.0 wrote goes on in the same change log and table, and widens there.

`make`, run with that release's program, made the archive. Its key is a dummy.
"""

import json
import re
import subprocess
import tarfile
from pathlib import Path

import pytest

from testbed import query_changelog, unique
from testbed.host import CHECKOUT
from testbed.services.postgres import find_programs

ARCHIVE = Path(__file__).with_name("released") / "tables/0.1.0.tar.gz"
CONFIG = """
[connections.db]
type = "postgres"
url = { env = "DATABASE_URL" }

[consumers.c]
from = "file:in"
mode = "payload"
to = ["changelog:lake", "db:orders"]
"""
# That release made `price` a bigint, and left 19.99, "A7" and 0.5 in `_rescued`.
BATCHES = [
    [{"id": 1, "price": 20, "code": 7, "ID": "x", "ship": {"kg": 1}}],
    [{"id": 2, "price": 19.99, "code": "A7", "ship": {"kg": 0.5}}],
]


def run(node, name, rows):
    file = node.write(f"in/{name}.jsonl", "".join(f"{json.dumps(row)}\n" for row in rows))
    node.cli("run", "--until-idle", "200ms")
    file.unlink()


def make(node, url):
    node.env["DATABASE_URL"] = url
    node.config(CONFIG)
    for number, rows in enumerate(BATCHES):
        run(node, number, rows)
    dump = [find_programs() / "pg_dump", "--inserts", "--no-owner", url]
    lines = subprocess.check_output(dump, text=True).splitlines()
    node.write("dump.sql", "\n".join(it for it in lines if not it.startswith(("--", "\\"))))
    for reserve in node.dir.rglob("reserve"):
        reserve.unlink()
    with tarfile.open(ARCHIVE, "x:gz") as archive:
        for part in ["forebay.toml", "forebay.key", "forebay-data", "lake", "in", "dump.sql"]:
            archive.add(node.dir / part, part)


@pytest.fixture
def database(forebay, postgres):
    with tarfile.open(ARCHIVE) as stored:
        stored.extractall(forebay.dir, filter="data")
    name = unique()
    postgres.query(f"CREATE DATABASE {name}")
    own = type(postgres)({"URL": f"{postgres.url.rpartition('/')[0]}/{name}"})
    own.query((forebay.dir / "dump.sql").read_text())
    forebay.env["DATABASE_URL"] = own.url
    yield own
    postgres.query(f"DROP DATABASE {name} WITH (FORCE)")


def column(forebay, database, name):
    """Its values, which the log and the table must agree on."""
    logged = query_changelog(forebay.dir / "lake", f"SELECT {name} AS v FROM log ORDER BY id")
    assert database.query(f"SELECT {name} AS v FROM orders ORDER BY id") == logged
    return [row["v"] for row in logged]


def test_the_next_fraction_widens_the_column_and_brings_back_what_was_rescued(forebay, database):
    assert column(forebay, database, "price") == [20, None]
    run(forebay, "later", [{"ID": "y", "id": 3, "price": 0.01, "ship": {"kg": 2.5}}])
    assert column(forebay, database, "price") == [20, 19.99, 0.01]
    assert column(forebay, database, '"ID_2"') == ["x", None, "y"]
    assert [row["kg"] for row in forebay.rows("lake", "ship.kg")] == [1, 0.5, 2.5]
    assert forebay.rows("lake", "_rescued")[1] == {"_rescued": '{"$.code":"A7"}'}


def test_the_command_brings_back_what_was_rescued_before_any_run(forebay, database):
    forebay.cli("schema", "widen", "c", "price", "double", "--yes")
    forebay.cli("schema", "widen", "c", "code", "string", "--yes")
    assert column(forebay, database, "price") == [20, 19.99]
    run(forebay, "later", [{"id": 3, "price": 1.5, "code": "B8"}])
    assert column(forebay, database, "price") == [20, 19.99, 1.5]
    assert column(forebay, database, "code") == ["7", "A7", "B8"]


def test_the_changelogs_statements_bring_back_what_was_rescued(database):
    (sql,) = re.findall(r"```sql\n(.*?)```", (CHECKOUT / "CHANGELOG.md").read_text(), re.DOTALL)
    database.query(f"ALTER TABLE orders ALTER price TYPE numeric(9,2); {sql}")
    [_, row] = database.query("SELECT price::text, ship FROM orders ORDER BY id")
    assert row == {"price": "19.99", "ship": {"kg": 0.5}}
