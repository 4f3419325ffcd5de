"""What the test bed needs from the machine: ports, a cache folder and the checkout."""

import fcntl
import os
import secrets
import shutil
import socket
from collections.abc import Callable
from pathlib import Path

LOOPBACK = "127.0.0.1"
CHECKOUT = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("FOREBAY_TESTBED") or "~/.cache/forebay-testbed").expanduser()

# Below the ephemeral range, so that no outgoing connection takes a port while its owner restarts.
_PORTS = range(12000, 32000)
_handed_out: set[int] = set()


class MissingToolError(Exception):
    """A program that the test bed cannot install by itself is absent."""


def free_port() -> int:
    """A loopback port that nothing listens on and that this process has not handed out."""
    while True:
        # Not `random`: tests seed it, and parallel workers would then pick the same ports.
        port = secrets.choice(_PORTS)
        if port in _handed_out:
            continue
        with socket.socket() as probe:
            try:
                probe.bind((LOOPBACK, port))
            except OSError:
                continue
        _handed_out.add(port)
        return port


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


def unique(prefix: str = "t") -> str:
    """A name that no other test uses, valid as a queue, topic, bucket or unquoted table name."""
    return f"{prefix}{secrets.token_hex(6)}"


def require(program: str, remedy: str) -> str:
    path = shutil.which(program)
    if path is None:
        raise MissingToolError(f"`{program}` is not on PATH: {remedy}")
    return path


def cached(name: str, marker: str, install: Callable[[Path], object]) -> Path:
    """The cache's folder `name`, which `install` fills unless it already holds `marker`."""
    folder = CACHE / name
    CACHE.mkdir(parents=True, exist_ok=True)
    unfinished = CACHE / f"{name}.unfinished"
    with (CACHE / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if unfinished.exists() or not any(folder.glob(marker)):
            unfinished.touch()
            shutil.rmtree(folder, ignore_errors=True)
            install(folder)
            unfinished.unlink()
    return folder
