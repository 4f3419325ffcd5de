"""For a peer on the JVM, whose start-up would outweigh the work: see `Trial.measure_self_timed`."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil


def _cpu_s(root: psutil.Process) -> float:
    total = 0.0
    for process in [root, *root.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total


@contextmanager
def timed(pid: int) -> Iterator[None]:
    """Prints the block's seconds, and the CPU that this process and those below it spent in it."""
    root = psutil.Process(pid)
    started, cpu_s = time.monotonic(), _cpu_s(root)
    yield
    print(time.monotonic() - started, _cpu_s(root) - cpu_s, flush=True)
