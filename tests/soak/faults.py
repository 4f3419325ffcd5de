"""What is done to Forebay. The seed fixes the faults and their order, but not what they hit."""

import random
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

from soak.rig import Rig
from testbed import wait_until
from testbed.forebay import Json

Fault = Callable[[], AbstractContextManager[None]]
#: Within the dedup window, and the hour by which Kafka lets a record's time be ahead.
CLOCK_STEP_S = 45 * 60
OUTAGE_S = 3


class Tormentor:
    def __init__(self, rig: Rig, seed: int, count_results: Callable[[], int]) -> None:
        self._count_results = count_results
        self.rig, self.random = rig, random.Random(seed)
        self.done: Counter[str] = Counter()
        self.running = rig.forebay.start()
        self._clock_s = 0

    def brief_faults(self) -> dict[str, Fault]:
        return {
            "cut connections": self._cut,
            "refused connections": partial(self._network, lambda proxy: proxy.refuse()),
            "frozen connections": partial(self._network, lambda proxy: proxy.freeze()),
            "lost replies": self._lost_replies,
            "full disk": self._full_disk,
            "clock step": self._clock_step,
        }

    def restarts(self) -> dict[str, Fault]:
        names = ["kafka", "rabbitmq", "postgres"]
        return {f"{name} restart": partial(self._restart, name) for name in names}

    def kill(self) -> None:
        """One life: most are killed at work, some amid another fault, and some while starting."""
        life_s, luck = min(self.random.expovariate(1.5), 4), self.random.random()
        name, fault = self.random.choice(list(self.brief_faults().items()))
        if luck < 0.1:
            time.sleep(life_s / 5)
        else:
            self.status()
            time.sleep(life_s)
        self.running.assert_alive()
        if luck > 0.7:
            with fault():
                time.sleep(0.3)
                self.running.kill()
            self.done[name] += 1
        self.running.kill()
        self.done["kill -9"] += 1
        self.running = self.rig.forebay.start()

    def outlive(self, name: str, fault: Fault) -> None:
        """A restart would hide a lane that hangs, so this process must get over it by itself."""
        self.status()
        with fault():
            time.sleep(OUTAGE_S)
        self.done[name] += 1
        before = self._progress()
        stuck: list[str] = []

        def all_moved() -> bool:
            stuck[:] = [key for key, count in self._progress().items() if count <= before[key]]
            return not stuck

        try:
            wait_until(all_moved, interval=0.5)
        except TimeoutError:
            raise TimeoutError(f"after {name}, these never went on: {stuck}") from None

    def status(self) -> Json:
        def ready() -> Json | None:
            self.running.assert_alive()
            return self.rig.status()

        return wait_until(ready, "Forebay to be ready", interval=0.05)

    def _progress(self) -> dict[str, int]:
        counts = {"job results": self._count_results()}
        for name, consumer in self.status()["consumers"].items():
            counts[name] = consumer["received"]
            counts |= {f"{name} {t['address']}": t["delivered"] for t in consumer["targets"]}
        return counts

    @contextmanager
    def _network(self, action: Callable[..., None]) -> Iterator[None]:
        for proxy in self.rig.proxies.values():
            action(proxy)
        yield
        for proxy in self.rig.proxies.values():
            proxy.thaw()

    def _cut(self) -> AbstractContextManager[None]:
        return self._network(lambda proxy: proxy.cut())

    @contextmanager
    def _lost_replies(self) -> Iterator[None]:
        with self._network(lambda proxy: proxy.freeze(requests=False)):
            yield
            for proxy in self.rig.proxies.values():
                proxy.cut()

    @contextmanager
    def _full_disk(self) -> Iterator[None]:
        disk, before = self.rig.disk, self.rig.disk.refused
        disk.fill(room_bytes=self.random.randrange(20_000))
        wait_until(lambda: disk.refused > before, "a write to find the disk full")
        yield
        disk.free()

    @contextmanager
    def _clock_step(self) -> Iterator[None]:
        others = [each for each in (-CLOCK_STEP_S, 0, CLOCK_STEP_S) if each != self._clock_s]
        self._clock_s = self.random.choice(others)
        self.rig.disk.step_clock(self._clock_s)
        yield

    @contextmanager
    def _restart(self, name: str) -> Iterator[None]:
        with self.rig.in_use[name]:
            self.rig.servers[name].restart(crash=True)
        yield
