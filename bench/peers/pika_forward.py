"""The least that moves a message: pika_forward URL SOURCE TARGET. It waits for no confirm."""

import signal
import sys
from typing import Any

import pika


def main(url: str, source: str, target: str) -> None:
    def forward(channel: Any, method: Any, properties: Any, body: bytes) -> None:
        channel.basic_publish("", target, body, properties)
        channel.basic_ack(method.delivery_tag)

    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    channel = pika.BlockingConnection(pika.URLParameters(url)).channel()
    channel.basic_qos(prefetch_count=5000)
    channel.basic_consume(source, forward)
    channel.start_consuming()


if __name__ == "__main__":
    main(*sys.argv[1:])
