"""The suite that every broker's connector passes; docs/connectors/README.md describes it.

A test takes `broker` and knows it only through its adapter, so none names a broker's settings.
"""

from urllib.parse import urlsplit

import pytest

from testbed import unique
from testbed.host import LOOPBACK


@pytest.fixture
def name():
    """A consumer's name of the test's own, since some brokers make a shared group of it."""
    return unique("c")


@pytest.fixture
def consume(forebay, broker, name):
    """Writes a config with one consumer of `broker`."""

    def configure(source, *targets, node=forebay, connection=None):
        node.config(
            connections={broker.type: connection or broker.connection()},
            consumers={name: {"from": source, "to": list(targets)}},
        )

    return configure


@pytest.fixture
def proxy_if_local(broker):
    host = urlsplit(broker.url if "//" in broker.url else f"//{broker.url}").hostname
    return broker.proxy() if host in (LOOPBACK, "localhost") else None


@pytest.fixture
def proxy(proxy_if_local):
    return proxy_if_local or pytest.skip("only a broker on loopback can be put behind the proxy")
