"""The conformance suite against a user's own service, described by `CONFORMANCE_*` variables.

Only the queues that the user names are touched, and none is created or deleted.
"""

import argparse
import os
import sys
from contextlib import closing
from dataclasses import replace
from pkgutil import resolve_name
from typing import Any

import pytest

from testbed.brokers import Broker, Queue
from testbed.host import CHECKOUT
from testbed.proxy import Proxy
from testbed.waiting import wait_until

PREFIX = "CONFORMANCE_"
#: Set by `main` alone, so that no other run of the tests reaches a live service.
CHOSEN = "FOREBAY_LIVE_TYPE"
ADAPTERS = {
    "amqp": "testbed.brokers.amqp:Amqp",
    "eventhubs": "testbed.brokers.eventhubs:EventHubs",
    "kafka": "testbed.brokers.kafka:Kafka",
    "msmq": "testbed.brokers.msmq:Msmq",
    "rabbitmq": "testbed.brokers.rabbitmq:RabbitMq",
    "servicebus": "testbed.brokers.servicebus:ServiceBus",
    "solace": "testbed.brokers.amqp:Solace",
    "sqs": "testbed.brokers.sqs:Sqs",
}
QUEUES = "two empty queues that nothing else uses, as NAME,NAME"
LONGEST_LEASE_S = 60


def chosen() -> str | None:
    return os.environ.get(CHOSEN)


def _settings() -> dict[str, str]:
    ours = {name: value for name, value in os.environ.items() if name.startswith(PREFIX) and value}
    return {name.removeprefix(PREFIX): value for name, value in ours.items()}


def _names() -> list[str]:
    names = (name.strip() for name in _settings()["QUEUES"].split(","))
    return list(dict.fromkeys(filter(None, names)))


class Live(Broker):
    """Goes before an adapter, and takes from it whatever would change the service."""

    def __init__(self, settings: dict[str, str]) -> None:
        super().__init__(settings)
        self._unused = _names()
        self._used: list[Queue] = []

    def connection(self, via: Proxy | None = None) -> dict[str, Any]:
        variables = {self.settings[name]: {"env": PREFIX + name} for name in self.live_settings}
        table = super().connection()  # type: ignore[safe-super]
        return {k: variables.get(v, v) if isinstance(v, str) else v for k, v in table.items()}

    def connection_with_password(self, password: str) -> dict[str, Any] | None:
        if self.settings.get("TRY_WRONG_KEY") != "yes":
            pytest.skip(f"a wrong password can lock an account; set {PREFIX}TRY_WRONG_KEY=yes")
        return super().connection_with_password(password)

    def create(self, name: str | None = None, **options: Any) -> Queue:
        if name or options or not self._unused:
            pytest.skip("this test needs a queue that it can make itself")
        self._used.append(self.adopt(self._unused.pop(0)))
        return self._used[-1]

    def delete(self, queue: Queue) -> None:
        pytest.skip("a live queue is never deleted")

    def close(self) -> None:
        """Leave the queues empty. What a killed run held comes back only when its lease ends."""
        try:
            for queue in self._used:
                wait_until(
                    lambda: not self.drain(queue) and not self.count(queue),  # noqa: B023
                    f"{queue.name} to be empty",
                )
        finally:
            super().close()


def connect() -> Broker:
    adapter, settings = resolve_name(ADAPTERS[os.environ[CHOSEN]]), _settings()
    traits = replace(
        adapter.traits,
        largest_body_bytes=int(
            settings.get("LARGEST_BODY_BYTES", adapter.traits.largest_body_bytes)
        ),
        durable=True,
        ordered=None,
        short_lease={},
        short_lease_s=adapter.traits.short_lease_s
        and int(settings.get("LEASE_S", LONGEST_LEASE_S)),
    )
    broker: Broker = type("LiveBroker", (Live, adapter), {"traits": traits})(settings)
    return broker


def _check_settings(wanted: dict[str, str]) -> None:
    settings = _settings()
    missing = [f"  {PREFIX}{name}: {what}" for name, what in wanted.items() if name not in settings]
    if missing:
        sys.exit("\n".join(["error: set these variables first:", *missing]))
    if len(_names()) < 2:
        sys.exit(f"error: {PREFIX}QUEUES must name {QUEUES}")
    for name in ["LARGEST_BODY_BYTES", "LEASE_S"]:
        if not settings.get(name, "1").isdecimal():
            sys.exit(f"error: {PREFIX}{name} must be a whole number")
    if int(settings.get("LEASE_S", 1)) > LONGEST_LEASE_S:
        sys.exit(f"error: give the queues a lease of at most {LONGEST_LEASE_S} s")


def _check_queues() -> None:
    with closing(connect()) as broker:
        for name in _names():
            try:
                waiting = broker.count(broker.adopt(name))
            except pytest.skip.Exception:
                continue
            except Exception as error:
                why = f"{type(error).__name__}: {error}".replace(broker.url, "the service")
                sys.exit(f"error: cannot read `{name}`, which must exist: {why}")
            if waiting:
                sys.exit(f"error: `{name}` holds messages, which the tests would take; empty it")


class _OnlyLiveTests:
    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        items[:] = [item for item in items if "broker" in item.fixturenames]


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/conformance", description=__doc__)
    parser.add_argument("type", choices=ADAPTERS)
    parser.add_argument("pytest_arguments", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    os.environ[CHOSEN] = arguments.type
    _check_settings(resolve_name(ADAPTERS[arguments.type]).live_settings | {"QUEUES": QUEUES})
    _check_queues()
    # One test at a time, as they share the queues. Long tracebacks would print secrets.
    flags = ["--tb=short", *arguments.pytest_arguments, "--numprocesses=0"]
    sys.exit(pytest.main([str(CHECKOUT / "tests/conformance"), *flags], [_OnlyLiveTests()]))
