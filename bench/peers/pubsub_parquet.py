"""A subscription to Parquet with Google's client: pubsub_parquet HOST SUBSCRIPTION COUNT FOLDER.

Like Forebay it acknowledges only what is on disk.
"""

import os
import queue
import sys
from typing import Any

from google.cloud import pubsub_v1

from bench.peers.arrow_orders import SYNCED_BATCH, write_synced


def main(host: str, subscription: str, count: int, folder: str) -> None:
    # With this set, the client looks for no credentials.
    os.environ["PUBSUB_EMULATOR_HOST"] = host
    arrivals: queue.SimpleQueue[Any] = queue.SimpleQueue()
    flow = pubsub_v1.types.FlowControl(max_messages=2 * SYNCED_BATCH)
    with pubsub_v1.SubscriberClient() as client:
        stream = client.subscribe(
            subscription, arrivals.put, flow, await_callbacks_on_shutdown=True
        )
        seen: set[str] = set()
        while len(seen) < count:
            batch, bodies = list[Any](), list[bytes]()
            while len(bodies) < SYNCED_BATCH and len(seen) < count:
                batch.append(message := arrivals.get())
                if message.message_id not in seen:
                    seen.add(message.message_id)
                    bodies.append(message.data)
            write_synced(f"{folder}/{len(seen):09}.parquet", bodies)
            for message in batch:
                message.ack()
        stream.cancel()
        stream.result()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[4])
