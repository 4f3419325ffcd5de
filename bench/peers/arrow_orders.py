"""The pyarrow half of the Python peers."""

import os
from collections.abc import Iterable
from typing import Any

import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq

_LINE = pa.struct({"sku": pa.string(), "quantity": pa.int64(), "price": pa.float64()})
SCHEMA = pa.schema(
    {
        "id": pa.int64(),
        "reference": pa.string(),
        "ordered_at": pa.string(),
        "status": pa.string(),
        "express": pa.bool_(),
        "country": pa.string(),
        "customer": pa.struct({"id": pa.int64(), "email": pa.string(), "city": pa.string()}),
        "total": pa.float64(),
        "note": pa.string(),
        "lines": pa.list_(_LINE),
    }
)
ROW_GROUP_ROWS = 50_000
#: How many messages a peer writes and syncs before it acknowledges them.
SYNCED_BATCH = 10_000


def write_synced(path: str, bodies: list[bytes]) -> None:
    """Parse JSON orders with Arrow's own reader, and return once they are on disk."""
    parsing = pyarrow.json.ParseOptions(explicit_schema=SCHEMA)
    table = pyarrow.json.read_json(pa.BufferReader(b"\n".join(bodies)), parse_options=parsing)
    with open(path, "wb") as file:
        pq.write_table(table, file, compression="zstd")
        file.flush()
        os.fsync(file.fileno())


def write_orders(folder: str, batches: Iterable[list[Any]]) -> None:
    """Write lists of orders, each a dict or a tuple in the schema's order, to one file."""
    row_type = pa.struct(list(SCHEMA))
    with pq.ParquetWriter(f"{folder}/orders.parquet", SCHEMA, compression="zstd") as writer:
        group = []
        for batch in batches:
            group.append(pa.RecordBatch.from_struct_array(pa.array(batch, row_type)))
            if sum(map(len, group)) >= ROW_GROUP_ROWS:
                writer.write_table(pa.Table.from_batches(group))
                group = []
        if group:
            writer.write_table(pa.Table.from_batches(group))
