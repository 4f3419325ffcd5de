"""Finding or starting the services that a test session or a benchmark needs."""

import signal
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

from testbed.services import SERVICES, Service, settings_from_environment


def unwind_on_sigterm() -> None:
    """Servers have sessions of their own, so they would outlive a process that just died."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def private_service(name: str) -> AbstractContextManager[Service]:
    return temporary(name, SERVICES[name])


@contextmanager
def temporary(name: str, make: Callable[[Path], Service]) -> Iterator[Service]:
    # Not under pytest's own folder, which the user that runs PostgreSQL may not enter.
    service = make(Path(tempfile.mkdtemp(prefix=f"forebay-{name}-")))
    try:
        service.start()
        yield service
    finally:
        service.destroy()


class Pool(ExitStack):
    """Services named by the environment, or else started on first use and stopped on exit."""

    def __init__(self) -> None:
        super().__init__()
        self._settings: dict[str, Mapping[str, str]] = {}

    def settings(self, name: str) -> Mapping[str, str]:
        if name not in self._settings:
            self._settings[name] = (
                settings_from_environment(name)
                or self.enter_context(private_service(name)).settings
            )
        return self._settings[name]
