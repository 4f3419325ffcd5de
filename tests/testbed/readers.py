"""Runs the very code that the docs show for reading a change log."""

import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from testbed.host import CHECKOUT
from testbed.spark import QUICK_JVM

READERS = ["DuckDB", "pyarrow", "Spark"]
START_SPARK = """
from pyspark.sql import SparkSession
settings = {"spark.ui.enabled": "false", "spark.driver.bindAddress": "127.0.0.1"}
settings["spark.sql.codegen.wholeStage"] = "false"
spark = SparkSession.builder.master("local[1]").config(map=settings).getOrCreate()
"""
# Each makes a list of dictionaries of `table`.
ALL_ROWS = {
    "DuckDB": "[dict(zip(table.columns, row)) for row in table.fetchall()]",
    "pyarrow": "table.to_pylist(maps_as_pydicts='strict')",
    "Spark": "[json.loads(row) for row in table.toJSON().collect()]",
}


def documented(reader: str) -> str:
    page = (CHECKOUT / "docs/connectors/changelog.md").read_text()
    (code,) = re.findall(rf"```python\n# {reader}\n(.*?)```", page, re.DOTALL)
    return str(code)


def run_reader(reader: str, query: str, folder: Path, env: dict[str, str]) -> Any:
    """Run `query`, which is given `read(path)`, and return what it leaves in `result`."""
    program = f"""
import json
{START_SPARK if reader == "Spark" else ""}
def read(path):
    names = dict(globals())
    exec({documented(reader)!r}.replace("lake/orders", path), names)
    return names["orders"]
{query}
print(json.dumps(result))
"""
    env = env | {"SPARK_LOCAL_IP": "127.0.0.1", "JAVA_TOOL_OPTIONS": QUICK_JVM}
    env["LC_ALL"] = "C.UTF-8"
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=folder, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


def read_logs(reader: str, logs: list[str], folder: Path, env: dict[str, str]) -> list[Any]:
    """Every row of each change log, in the order of capture."""
    query = f"result = [{ALL_ROWS[reader]} for table in map(read, {logs!r})]"
    tables = run_reader(reader, query, folder, env)
    return [sorted(rows, key=lambda row: (row["_seq"], row["_row"])) for rows in tables]
