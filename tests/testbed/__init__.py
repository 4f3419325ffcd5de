"""Real services on loopback, and the harness that drives the `forebay` binary against them."""

from testbed.waiting import wait_until

__all__ = ["wait_until"]
