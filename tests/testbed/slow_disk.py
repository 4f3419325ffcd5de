"""A slow, stuck or full disk and a stepped clock, for processes started with `SlowDisk.env`."""

import mmap
import subprocess
from pathlib import Path

from testbed.host import require
from testbed.waiting import wait_until

# The 64-bit words of the page that is shared with slow_disk.c.
DELAY_US, STALLED, SYNCS, HELD, FILLING, ROOM_BYTES, REFUSED, CLOCK_STEP_S = range(8)


class SlowDisk:
    def __init__(self, folder: Path) -> None:
        library, control = folder / "slow_disk.so", folder / "slow_disk.control"
        compiler = [require("cc", "install a C compiler"), "-O1", "-Wall", "-Werror", "-fPIC"]
        source = Path(__file__).with_suffix(".c")
        subprocess.run([*compiler, "-shared", "-o", str(library), str(source), "-ldl"], check=True)
        control.write_bytes(bytes(mmap.PAGESIZE))
        with control.open("r+b") as file:
            self._words = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
        self.env = {"LD_PRELOAD": str(library), "SLOW_DISK_CONTROL": str(control)}

    @property
    def syncs(self) -> int:
        """How many syncs have begun."""
        return self._words[SYNCS]

    def delay(self, seconds: float) -> None:
        self._words[DELAY_US] = round(seconds * 1e6)

    def stall(self) -> None:
        """From now on no sync returns, until `resume`."""
        self._words[HELD] = 0
        self._words[STALLED] = 1

    def wait_until_held(self) -> None:
        wait_until(lambda: self._words[HELD], "a sync to reach the stalled disk")

    def resume(self) -> None:
        self._words[STALLED] = 0

    @property
    def refused(self) -> int:
        """How many writes have found the disk full."""
        return self._words[REFUSED]

    def fill(self, room_bytes: int = 0) -> None:
        """After so many more bytes, every write to a file fails with ENOSPC, until `free`."""
        self._words[ROOM_BYTES] = room_bytes
        self._words[FILLING] = 1

    def free(self) -> None:
        self._words[FILLING] = 0

    def step_clock(self, seconds: int) -> None:
        """Put the time of day this far from the machine's."""
        self._words[CLOCK_STEP_S] = seconds
