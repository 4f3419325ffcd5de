"""CSV to Parquet with DuckDB, which is told the columns: duckdb_csv FILE FOLDER."""

import sys

import duckdb

from bench.columns import DUCKDB_COLUMNS

if __name__ == "__main__":
    source, folder = sys.argv[1:]
    database = duckdb.connect(config={"preserve_insertion_order": False})
    columns = {name: "VARCHAR" if "(" in kind else kind for name, kind in DUCKDB_COLUMNS.items()}
    rows = database.read_csv(source, header=True, columns=columns, auto_detect=False)
    rows.write_parquet(f"{folder}/orders.parquet", compression="zstd")
