"""DuckDB, pyarrow and Spark read a change log with the very code that the docs show."""

import json
import re
import subprocess
import sys

import pytest

from testbed.feed import consume, deliver
from testbed.host import CHECKOUT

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
from pyspark.sql import SparkSession
settings = {"spark.ui.enabled": "false", "spark.driver.bindAddress": "127.0.0.1"}
spark = SparkSession.builder.master("local[1]").config(map=settings).getOrCreate()
grown = sorted(read("grown").select("id", "zip", "city", "customer.tier").collect())
rows = read("declared").selectExpr("_seq", "city", "unix_micros(seen)").collect()
declared = [row[1:] for row in sorted(rows)]
spark.stop()
""",
}


def documented(reader):
    page = (CHECKOUT / "docs/connectors/changelog.md").read_text()
    (code,) = re.findall(rf"```python\n# {reader}\n(.*?)```", page, re.DOTALL)
    return code


@pytest.mark.parametrize("reader", QUERIES)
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

    program = f"""
import json
def read(path):
    names = dict(globals())
    exec({documented(reader)!r}.replace("lake/orders", path), names)
    return names["orders"]
{QUERIES[reader]}
print(json.dumps([grown, declared]))
"""
    env = node.env | {"SPARK_LOCAL_IP": "127.0.0.1", "JAVA_TOOL_OPTIONS": "-XX:TieredStopAtLevel=1"}
    env["LC_ALL"] = "C.UTF-8"
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    grown, declared = json.loads(done.stdout.splitlines()[-1])
    assert grown == GROWN
    assert declared == [[None, MICROS[0]], [None, MICROS[1]], ["Köln", MICROS[2]]]
