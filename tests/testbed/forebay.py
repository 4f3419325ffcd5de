"""The `forebay` binary in a folder of its own, driven as a user drives it.

Every status that passes through here is checked to add up, and no command may panic.
"""

import json
import os
import random
import signal
import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event
from typing import Any

from testbed import toml
from testbed.host import CHECKOUT
from testbed.parquet import read_changelog
from testbed.waiting import PATIENCE_S, wait_until

Json = dict[str, Any]
FATES = ["delivered", "dead_letters", "forwarded", "discarded", "lost", "pending"]
PANIC = "panicked at"


def find_binary() -> Path:
    return Path(os.environ.get("FOREBAY_BIN") or CHECKOUT / "target/debug/forebay").resolve()


def check_counts(status: Json) -> Json:
    for name, consumer in status["consumers"].items():
        for lane in consumer["targets"]:
            total = sum(lane.get(fate, 0) for fate in FATES)
            assert lane["accepted"] == total, f"the counts of {name} do not add up: {lane}"
    return status


class Running:
    """A command in the background, with its two outputs in files."""

    def __init__(self, command: list[str], folder: Path, env: dict[str, str], stem: Path) -> None:
        self._out, self._err = stem.with_suffix(".out"), stem.with_suffix(".err")
        with self._out.open("wb") as out, self._err.open("wb") as err:
            self.process = subprocess.Popen(
                command, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=out, stderr=err
            )
        self.pid = self.process.pid

    @property
    def stdout(self) -> str:
        return self._out.read_text(errors="replace")

    @property
    def log(self) -> str:
        """Standard error so far."""
        return self._err.read_text(errors="replace")

    @property
    def alive(self) -> bool:
        return self.process.poll() is None

    def assert_alive(self) -> None:
        assert self.alive, f"forebay ended by itself with {self.process.returncode}:\n{self.log}"

    def wait_for_log(self, text: str) -> None:
        def logged() -> bool:
            alive = self.alive
            found = text in self.log
            assert found or alive, f"forebay ended without logging {text!r}:\n{self.log}"
            return found

        wait_until(logged, f"{text!r} in the log")

    def wait(self, timeout: float = PATIENCE_S) -> int:
        return self.process.wait(timeout)

    def kill(self) -> None:
        """`kill -9`."""
        self.process.kill()
        self.process.wait()

    def stop(self, stop_signal: int = signal.SIGTERM) -> None:
        """Ask for a clean stop, which must end with exit code 0."""
        self.process.send_signal(stop_signal)
        code = self.wait()
        assert code == 0, f"forebay exited with {code} on signal {stop_signal}:\n{self.log}"


class Forebay:
    def __init__(self, binary: Path, folder: Path) -> None:
        self.binary = binary
        #: The working directory, which holds `forebay.toml`.
        self.dir = folder / "work"
        self.data_dir = self.dir / "forebay-data"
        self.env = {k: v for k, v in os.environ.items() if not k.startswith("FOREBAY_")}
        self._logs = folder / "logs"
        self._started: list[Running] = []
        self._transcript: list[str] = []
        self.dir.mkdir(parents=True)
        self._logs.mkdir()

    def write(self, name: str, content: str | bytes) -> Path:
        """Write a file, whole or not at all, in the working directory."""
        path, partial = self.dir / name, self._logs / "partial"
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(content.encode() if isinstance(content, str) else content)
        return partial.replace(path)

    def config(self, text: str = "", **tables: object) -> None:
        """Write `forebay.toml` from keyword arguments, TOML text, or the first then the second."""
        self.write("forebay.toml", f"{toml.document(tables)}\n{text}" if tables else text)

    def cli(
        self,
        *args: str | Path,
        stdin: str | bytes = b"",
        expect: int | None = 0,
        timeout: float = PATIENCE_S,
    ) -> subprocess.CompletedProcess[str]:
        """Run a command to its end, and check its exit code unless `expect` is None."""
        words = [str(arg) for arg in args]
        try:
            done = subprocess.run(
                [self.binary, *words],
                cwd=self.dir,
                env=self.env,
                input=stdin.encode() if isinstance(stdin, str) else stdin,
                capture_output=True,
                timeout=timeout,
            )
        except subprocess.TimeoutExpired as expired:
            log = (expired.stderr or b"").decode(errors="replace")
            raise TimeoutError(f"forebay {words} did not end in {timeout:g} s:\n{log}") from None
        out, err = (data.decode(errors="replace") for data in (done.stdout, done.stderr))
        account = f"$ forebay {' '.join(words)}  (exit {done.returncode})\n{out[-3000:]}{err}"
        self._transcript.append(account)
        assert expect in (None, done.returncode), f"expected exit {expect}:\n{account}"
        assert PANIC not in err, account
        return subprocess.CompletedProcess(words, done.returncode, out, err)

    def json(self, *args: str | Path) -> Any:
        """The output of a command with `--json`."""
        return json.loads(self.cli(*args, "--json").stdout)

    def run_until_idle(self, *consumers: str, idle: str = "1s") -> Json:
        """Deliver all that is waiting, and return the final status."""
        return check_counts(self.json("run", *consumers, "--until-idle", idle))

    def start(self, *args: str) -> Running:
        """Start a command, `run` by default, in the background. It ends with the test."""
        stem = self._logs / str(len(self._started))
        running = Running([str(self.binary), *(args or ["run"])], self.dir, self.env, stem)
        self._started.append(running)
        return running

    def status(self) -> Json:
        return check_counts(self.json("status"))

    def lane(self, consumer: str, index: int = 0) -> Json:
        """The status of one of a consumer's targets."""
        lane: Json = self.status()["consumers"][consumer]["targets"][index]
        return lane

    def wait_for(self, consumer: str, index: int = 0, **counts: int) -> Json:
        """Wait until a lane has exactly these counts, such as `delivered=3, pending=0`."""
        lane: Json = {}

        def reached() -> bool:
            lane.update(self.lane(consumer, index))
            if all(lane[name] == count for name, count in counts.items()):
                return True
            if self._started:
                self._started[-1].assert_alive()
            return False

        try:
            wait_until(reached, interval=0.5)
        except TimeoutError:
            raise TimeoutError(f"{consumer} never reached {counts}; it has {lane}") from None
        return lane

    def rows(self, folder: str, columns: str = "*") -> list[Json]:
        """The rows of a change log below the working directory, in the order of capture."""
        return read_changelog(self.dir / folder, columns)

    def kill_repeatedly(
        self,
        traffic: Callable[[int], object],
        times: int = 20,
        *,
        consumer: str | None = None,
        window: float = 0.3,
        seed: int = 1,
    ) -> None:
        """Start `run` and `kill -9` it, `times` times, each at a random moment of real work.

        `traffic(round)` runs on another thread once for each start, and must give the consumer
        (by default, any) new messages. The kill comes up to `window` seconds after the status
        shows that some arrived, so that a slow start cannot make the kills harmless.
        """
        rng = random.Random(seed)

        def received() -> int:
            consumers = self.status()["consumers"]
            return sum(c["received"] for name, c in consumers.items() if consumer in (None, name))

        def has_received_more(running: Running, before: int, feeding_failed: Event) -> bool:
            running.assert_alive()
            return feeding_failed.is_set() or received() > before

        def feed(number: int, failed: Event) -> None:
            try:
                traffic(number)
            except BaseException:
                failed.set()
                raise

        with ThreadPoolExecutor(1) as feeder:
            for number in range(times):
                before, failed = received(), Event()
                running = self.start()
                feeding = feeder.submit(feed, number, failed)
                wait_until(
                    lambda: has_received_more(running, before, failed),  # noqa: B023
                    f"messages to arrive after start {number}",
                    interval=0.05,
                )
                # Squared, since most of the work comes straight after the first arrival.
                failed.wait(window * rng.random() ** 2)
                running.assert_alive()
                running.kill()
                feeding.result()

    def report(self) -> str:
        """What a reader of a failed test needs: the config and the latest output."""
        config = self.dir / "forebay.toml"
        parts = [f"In {self.dir}", config.read_text(errors="replace") if config.exists() else ""]
        parts += [f"$ {each.process.args!r} &\n{each.log[-4000:]}" for each in self._started[-3:]]
        return "\n".join(parts + [account[-4000:] for account in self._transcript[-3:]])

    def interrupt(self) -> None:
        """Ask all that runs to stop, and wait until it has, however it ends."""
        for running in self._started:
            running.process.terminate()
            running.wait()

    def close(self) -> None:
        for running in self._started:
            running.kill()
        for running in self._started:
            assert PANIC not in running.log, running.log
