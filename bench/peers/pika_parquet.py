"""A queue to Parquet with pika and pyarrow: pika_parquet URL QUEUE COUNT FOLDER.

Like Forebay it acknowledges only what is on disk. Arrow's own JSON reader does the parsing.
"""

import os
import sys
from typing import Any

import pika
import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq

from bench.peers.arrow_orders import SCHEMA

BATCH = 10_000


def main(url: str, queue: str, count: int, folder: str) -> None:
    bodies: list[bytes] = []
    parsing = pyarrow.json.ParseOptions(explicit_schema=SCHEMA)

    def on_message(channel: Any, method: Any, _: Any, body: bytes) -> None:
        bodies.append(body)
        taken = method.delivery_tag
        if len(bodies) == BATCH or taken == count:
            lines = pa.BufferReader(b"\n".join(bodies))
            table = pyarrow.json.read_json(lines, parse_options=parsing)
            with open(f"{folder}/{taken:09}.parquet", "wb") as file:
                pq.write_table(table, file, compression="zstd")
                file.flush()
                os.fsync(file.fileno())
            channel.basic_ack(taken, multiple=True)
            bodies.clear()
        if taken == count:
            channel.stop_consuming()

    with pika.BlockingConnection(pika.URLParameters(url)) as connection:
        channel = connection.channel()
        channel.basic_qos(prefetch_count=2 * BATCH)
        channel.basic_consume(queue, on_message)
        channel.start_consuming()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[4])
