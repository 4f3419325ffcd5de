"""JSON Lines to Parquet with DuckDB, which is told the columns: duckdb_json FILE FOLDER."""

import sys

import duckdb

from bench.columns import DUCKDB_COLUMNS

if __name__ == "__main__":
    source, folder = sys.argv[1:]
    database = duckdb.connect(config={"preserve_insertion_order": False})
    rows = database.read_json(source, format="newline_delimited", columns=DUCKDB_COLUMNS)
    rows.write_parquet(f"{folder}/orders.parquet", compression="zstd")
