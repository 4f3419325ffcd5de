"""The life of one server.

A service keeps its ports and data from `start` to `stop`, so a restart is invisible to a config.
It listens on loopback only, and only ever signals processes that it started.
"""

import contextlib
import os
import shutil
import signal
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

import psutil

from testbed.host import require
from testbed.waiting import wait_until

START_PATIENCE_S = 300.0


def java(heap: str) -> list[str]:
    """A small JVM that starts fast and leaves the cores to the code under test."""
    return [
        require("java", "install a JDK, version 17 or later"),
        f"-Xmx{heap}",
        "-XX:+UseSerialGC",
        "-XX:TieredStopAtLevel=1",
        "-XX:-UsePerfData",
        "-Djava.net.preferIPv4Stack=true",
    ]


def end_group(pid: int, stop_signal: int) -> None:
    """Signal the process group that `pid` leads, and wait until the whole family has gone."""
    try:
        leader = psutil.Process(pid)
        family = [leader, *leader.children(recursive=True)]
        os.killpg(pid, stop_signal)
    except (psutil.NoSuchProcess, ProcessLookupError):
        return

    def alive(process: psutil.Process) -> bool:
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    try:
        wait_until(lambda: not any(map(alive, family)), f"process {pid} to end", timeout=60)
    except TimeoutError:
        for process in filter(alive, family):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


class Service(ABC):
    name: ClassVar[str]
    #: The signals that end the server cleanly, and as a crash would.
    stop_signal: ClassVar[int] = signal.SIGTERM
    crash_signal: ClassVar[int] = signal.SIGKILL

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.log = folder / "server.log"
        self.processes: list[subprocess.Popen[bytes]] = []
        #: How to reach the service; a key `K` is exported as `FOREBAY_TEST_<NAME>_K`.
        self.settings: dict[str, str] = {}

    @classmethod
    def prefix(cls) -> str:
        return f"FOREBAY_TEST_{cls.name.upper()}_"

    @abstractmethod
    def prepare(self) -> dict[str, str]:
        """Install the program, choose ports and fill the folder. Returns the settings."""

    @abstractmethod
    def launch(self) -> None:
        """Spawn the server's processes."""

    @abstractmethod
    def is_ready(self) -> bool: ...

    def start(self) -> None:
        """Start the server, or start it again after `stop`, and wait until it serves."""
        if not self.settings:
            self.folder.mkdir(parents=True, exist_ok=True)
            self.settings = self.prepare()
        try:
            self.launch()
            wait_until(self._ready_or_dead, f"{self.name} to start", START_PATIENCE_S)
        except BaseException:
            self.stop(crash=True)
            raise

    def stop(self, *, crash: bool = False) -> None:
        while self.processes:
            process = self.processes.pop()
            if process.poll() is None:
                end_group(process.pid, self.crash_signal if crash else self.stop_signal)
            process.wait()

    def restart(self, *, crash: bool = False) -> None:
        self.stop(crash=crash)
        self.start()

    def destroy(self) -> None:
        self.stop(crash=True)
        shutil.rmtree(self.folder, ignore_errors=True)

    def spawn(
        self,
        command: Sequence[str | Path],
        env: Mapping[str, str] | None = None,
        user: str | None = None,
    ) -> subprocess.Popen[bytes]:
        with self.log.open("ab") as log:
            process = subprocess.Popen(
                command,
                cwd=self.folder,
                env={**os.environ, **(env or {})},
                user=user,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.processes.append(process)
        return process

    def run(self, command: Sequence[str | Path], user: str | None = None) -> None:
        """Run a set-up command to its end."""
        process = self.spawn(command, user=user)
        if process.wait() != 0:
            raise self._failure(process)
        self.processes.remove(process)

    def _ready_or_dead(self) -> bool:
        for process in self.processes:
            if process.poll() is not None:
                raise self._failure(process)
        return self.is_ready()

    def _failure(self, process: subprocess.Popen[bytes]) -> RuntimeError:
        tail = self.log.read_text(errors="replace")[-4000:]
        return RuntimeError(f"{self.name} exited with {process.returncode}:\n{tail}")
