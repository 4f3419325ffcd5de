"""An Iceberg REST catalog."""

from pathlib import Path
from typing import Any

from testbed.endpoint import Endpoint
from testbed.proxy import Proxy


class Catalog(Endpoint):
    service_name = "iceberg"
    url_setting = "URL"

    def connection(self, via: Proxy | None = None) -> dict[str, Any]:
        return {"type": "iceberg", "url": self.url_via(via)}

    def folder_of(self, name: str) -> Path:
        return Path(self.settings["WAREHOUSE"].removeprefix("file://"), *name.split("."))
