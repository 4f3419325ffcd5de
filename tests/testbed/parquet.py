"""Reading a change log as a user would, with DuckDB."""

from pathlib import Path
from typing import Any

from testbed.values import OURS


def query_changelog(folder: Path, sql: str) -> list[dict[str, Any]]:
    """Run `sql` with the folder's files as the table `log`. Without files there are no rows."""
    import duckdb  # Slow to load, and most processes that import this package never need it.

    files = sorted(str(path) for path in folder.rglob("*.parquet"))
    if not files:
        return []
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
        database.execute("SET TimeZone = 'UTC'")
        database.read_parquet(files, union_by_name=True).create_view("log")
        result = database.execute(sql)
        names = [column[0] for column in result.description]
        return [dict(zip(names, row, strict=True)) for row in result.fetchall()]


def read_changelog(folder: Path, columns: str = "*") -> list[dict[str, Any]]:
    """Every row, in the order of capture."""
    return query_changelog(folder, f"SELECT {columns} FROM log ORDER BY _spool, _seq, _row")


def payload_rows(folder: Path) -> list[dict[str, Any]]:
    """A change log's rows by pyarrow, without their origin. Nothing may have been rescued."""
    import pyarrow.parquet

    rows: list[dict[str, Any]] = []
    for path in sorted(folder.rglob("*.parquet")):
        rows += pyarrow.parquet.read_table(path).to_pylist(maps_as_pydicts="strict")
    assert [row["_rescued"] for row in rows if row.get("_rescued")] == []
    return [{name: value for name, value in row.items() if name not in OURS} for row in rows]
