"""Avro containers to Parquet with fastavro and pyarrow: fastavro_parquet FOLDER FOLDER."""

import gc
import sys
from pathlib import Path
from typing import Any

import fastavro

from bench.peers.arrow_orders import write_orders


def read_orders(path: Path) -> list[Any]:
    with path.open("rb") as file:
        return list(fastavro.reader(file))


if __name__ == "__main__":
    gc.disable()
    write_orders(sys.argv[2], map(read_orders, sorted(Path(sys.argv[1]).iterdir())))
