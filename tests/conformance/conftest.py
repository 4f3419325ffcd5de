"""The suite that every broker's connector passes; docs/connectors/README.md describes it.

A test takes `broker` and knows it only through its adapter, so none names a broker's settings.
"""

import pytest

from testbed import live, unique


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
    return None if live.chosen() else broker.proxy()


@pytest.fixture
def proxy(proxy_if_local):
    return proxy_if_local or pytest.skip("a live service cannot be put behind the proxy")
