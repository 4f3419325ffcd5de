"""Filters, masks and selects orders with DuckDB: duckdb_shaped FILE FOLDER."""

import sys

import duckdb

from bench.columns import DUCKDB_COLUMNS

KEY = "a dummy key"
#: It passes 99% of the orders, so that filtering saves next to no work.
WHERE = "status <> 'cancelled' and total > 50"
SELECT = ["id", "ordered_at", "country", "customer.email", "total * 1.19 as gross"]


def query() -> str:
    """DuckDB has no HMAC, so it is written out."""

    def padded(byte: int) -> str:
        return f"unhex('{bytes(it ^ byte for it in KEY.encode().ljust(64, bytes(1))).hex()}')"

    inner = f"unhex(sha256({padded(0x36)} || encode(customer.email)))"
    signed = f"sha256({padded(0x5C)} || {inner}) as email"
    return f"SELECT {', '.join(SELECT).replace('customer.email', signed)} FROM orders WHERE {WHERE}"


if __name__ == "__main__":
    source, folder = sys.argv[1:]
    database = duckdb.connect(config={"preserve_insertion_order": False})
    orders = database.read_json(source, format="newline_delimited", columns=DUCKDB_COLUMNS)
    orders.create_view("orders")
    database.sql(query()).write_parquet(f"{folder}/orders.parquet", compression="zstd")
