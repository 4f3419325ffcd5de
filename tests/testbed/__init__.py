"""Real services on loopback, and the harness that drives the `forebay` binary against them."""

from testbed.brokers import Message
from testbed.host import free_port, unique
from testbed.parquet import query_changelog, read_changelog
from testbed.proxy import Proxy
from testbed.waiting import wait_until

__all__ = [
    "Message",
    "Proxy",
    "free_port",
    "query_changelog",
    "read_changelog",
    "unique",
    "wait_until",
]
