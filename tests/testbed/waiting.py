"""Waiting for a condition, so that no test depends on how fast the machine is."""

import os
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

PATIENCE_S = float(os.environ.get("FOREBAY_TEST_PATIENCE_S", "120"))


def wait_until(
    condition: Callable[[], T | None],
    what: str = "",
    timeout: float = PATIENCE_S,
    interval: float = 0.2,
) -> T:
    """Return the first true value of `condition`, or raise `TimeoutError` naming `what`."""
    deadline = time.monotonic() + timeout
    pause = min(0.02, interval)
    while True:
        value = condition()
        if value:
            return value
        if time.monotonic() > deadline:
            raise TimeoutError(
                f"waited {timeout:g} s for {what or condition!r}; it last gave {value!r}"
            )
        time.sleep(pause)
        pause = min(pause * 2, interval)
