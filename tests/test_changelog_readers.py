"""DuckDB, pyarrow and Spark read a change log with the very code that the docs show."""

import shutil

import pytest

from testbed.feed import consume, deliver
from testbed.readers import READERS, read_logs, run_reader
from testbed.values import differences, exact_json

FIRST = [
    {"id": 1, "zip": "00501", "city": None, "customer": {"name": "A"}},
    {"id": 2, "zip": "a/b ü", "city": None, "customer": {"name": "B"}},
]
SECOND = [{"id": 3, "zip": "00501", "city": "Köln", "customer": {"name": "C", "tier": 2}}]
GROWN = [[1, "00501", None, None], [2, "a/b ü", None, None], [3, "00501", "Köln", 2]]
TIMES = ["0001-01-01T00:00:00Z", "2025-03-30T02:30:00", "9999-12-31T23:59:59Z"]
MICROS = [-62135596800000000, 1743301800000000, 253402300799000000]

# Each prints `grown` and `declared`, given `read(path)` made from the docs.
QUERIES = {
    "DuckDB": """
grown = read("grown").order("id").project("id, zip, city, customer.tier").fetchall()
declared = read("declared").order("_seq").project("city, epoch_us(seen)").fetchall()
""",
    "pyarrow": """
rows = read("grown").sort_by("id").to_pylist()
grown = [[row["id"], row["zip"], row["city"], row["customer"]["tier"]] for row in rows]
table = read("declared").sort_by("_seq")
declared = list(zip(table["city"].to_pylist(), table["seen"].cast("int64").to_pylist()))
""",
    "Spark": """
grown = sorted(read("grown").select("id", "zip", "city", "customer.tier").collect())
rows = read("declared").selectExpr("_seq", "city", "unix_micros(seen)").collect()
declared = [row[1:] for row in sorted(rows)]
""",
}


@pytest.mark.parametrize("reader", READERS)
def test_a_partitioned_log_whose_schema_grew_reads_as_one_table(new_forebay, tmp_path, reader):
    """Also a declared column that is null throughout one file, and the farthest dates."""
    node = new_forebay()
    consume(node, {"address": f"changelog:{tmp_path}/grown", "partition_by": ["zip"]})
    deliver(node, FIRST)
    deliver(node, SECOND)
    node = new_forebay()
    node.env["TZ"] = "Europe/Berlin"
    columns = [{"name": "city", "type": "string"}, {"name": "seen", "type": "timestamp"}]
    consume(node, f"changelog:{tmp_path}/declared", schema={"columns": columns})
    deliver(node, [{"city": None, "seen": time} for time in TIMES[:2]])
    deliver(node, [{"city": "Köln", "seen": TIMES[2]}])

    query = f"{QUERIES[reader]}\nresult = [grown, declared]"
    grown, declared = run_reader(reader, query, tmp_path, node.env)
    assert grown == GROWN
    assert declared == [[None, MICROS[0]], [None, MICROS[1]], ["Köln", MICROS[2]]]


@pytest.mark.parametrize("reader", READERS)
def test_a_log_whose_columns_widened_reads_as_one_table(forebay, reader):
    messages = [
        {"price": 20, "code": 7, "views": 1, "who": {"age": 30}, "tags": [], "opts": {}},
        {"price": 19.99, "code": "A7", "views": {"n": 2}, "who": {"age": 30.5}, "tags": [1]},
        {"who": {"home": {"city": "Lyon"}}, "opts": {"dark": True}, "tags": [2.5]},
    ]
    consume(forebay, "changelog:lake")
    for message in messages:
        deliver(forebay, [message])
    [rows] = read_logs(reader, ["lake"], forebay.dir, forebay.env)
    assert [differences(*pair) for pair in zip(rows, messages, strict=True)] == [[], [], []]
    assert [(row.get("price"), row.get("code")) for row in rows[:2]] == [(20.0, "7"), (19.99, "A7")]


def test_all_webhook_kinds_read_as_one_table_whatever_the_batches(forebay, shared_data):
    kinds = sorted((shared_data / "webhooks").glob("*.jsonl"))
    assert len(kinds) == 12
    (forebay.dir / "in").mkdir()
    for kind in kinds:
        shutil.copy(kind, forebay.dir / "in")
    messages = [exact_json(line) for kind in kinds for line in kind.read_bytes().splitlines()]
    logs = {f"by{size}": {"messages": size, "ttl": "1h"} for size in (1, 7, 1000)}
    to = [{"address": f"changelog:{log}", "batch": batch} for log, batch in logs.items()]
    forebay.config(consumers={"c": {"from": "file:in", "mode": "payload", "to": to}})
    forebay.cli("run", "--until-idle", "200ms", timeout=900)
    for lane in forebay.status()["consumers"]["c"]["targets"]:
        assert (lane["rows"], lane["dead_letters"], lane["rescued"]) == (len(messages), 0, 0)
    for reader in READERS:
        for rows in read_logs(reader, list(logs), forebay.dir, forebay.env):
            for row, message in zip(rows, messages, strict=True):
                assert (differences(row, message), row.get("_rescued")) == ([], None), reader
