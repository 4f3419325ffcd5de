"""What every fixture for a server has: its settings, proxies to it, and perhaps its process."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, ClassVar

from testbed.proxy import Proxy
from testbed.services import Service


class Endpoint(ABC):
    #: The name of the service, and the setting that holds its plain URL.
    service_name: ClassVar[str]
    url_setting: ClassVar[str]

    def __init__(self, settings: Mapping[str, str], private: Service | None = None) -> None:
        #: The `FOREBAY_TEST_<NAME>_*` variables, without that prefix.
        self.settings = settings
        self.url = settings[self.url_setting]
        self.cleanup = ExitStack()
        self._private = private

    @property
    def service(self) -> Service:
        """The server's process, to stop and start."""
        assert self._private, f"others use this server: take private_{self.service_name} instead"
        return self._private

    def restart(self, *, crash: bool = False) -> None:
        self.service.restart(crash=crash)

    def proxy(self) -> Proxy:
        """A new proxy to the server, for `connection(via=...)`. It closes with the test."""
        return self.cleanup.enter_context(Proxy(self.url))

    def url_via(self, proxy: Proxy | None) -> str:
        return proxy.url(self.url) if proxy else self.url

    @abstractmethod
    def connection(self, via: Proxy | None = None) -> dict[str, Any]:
        """The table for `[connections.NAME]` in Forebay's config."""

    def close(self) -> None:
        self.cleanup.close()
