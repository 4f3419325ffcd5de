"""A queue to Parquet with pika and pyarrow: pika_parquet URL QUEUE COUNT FOLDER.

Like Forebay it acknowledges only what is on disk.
"""

import sys
from typing import Any

import pika

from bench.peers.arrow_orders import SYNCED_BATCH, write_synced


def main(url: str, queue: str, count: int, folder: str) -> None:
    bodies: list[bytes] = []

    def on_message(channel: Any, method: Any, _: Any, body: bytes) -> None:
        bodies.append(body)
        taken = method.delivery_tag
        if len(bodies) == SYNCED_BATCH or taken == count:
            write_synced(f"{folder}/{taken:09}.parquet", bodies)
            channel.basic_ack(taken, multiple=True)
            bodies.clear()
        if taken == count:
            channel.stop_consuming()

    with pika.BlockingConnection(pika.URLParameters(url)) as connection:
        channel = connection.channel()
        channel.basic_qos(prefetch_count=2 * SYNCED_BATCH)
        channel.basic_consume(queue, on_message)
        channel.start_consuming()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[4])
