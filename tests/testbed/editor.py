"""A running node whose config is changed through the API, as the manager does it."""

import tomllib
from typing import Any

from testbed import toml
from testbed.api import TOKEN, Api
from testbed.forebay import Forebay, Json, Running
from testbed.host import LOOPBACK


class Editor(Api):
    running: Running

    def __init__(self, forebay: Forebay) -> None:
        super().__init__(forebay)
        self.file = forebay.dir / "forebay.toml"
        (forebay.dir / "files/in").mkdir(parents=True)

    def write(self, text: str = "", server: Json | None = None, **tables: object) -> None:
        """Write the config by hand: the text, the tables, and last `[server]`."""
        keys = {"listen": f"{LOOPBACK}:{self.port}", "token": TOKEN} | (server or {})
        self.forebay.write("forebay.toml", text + toml.document(tables | {"server": keys}))

    def open(self, text: str = "", server: Json | None = None, **tables: object) -> None:
        self.write(text, server, **tables)
        self.running = self.start()

    @property
    def text(self) -> str:
        return self.file.read_text()

    @property
    def saved(self) -> Json:
        return tomllib.loads(self.text)

    @property
    def revision(self) -> str:
        return str(self.get("/config")["revision"])

    def change(self, method: str, path: str, expect: int = 200, **body: Any) -> Any:
        """A change to the config as it is now. One that is refused must leave the file alone."""
        before = self.text
        if method == "DELETE":
            reply = self.call(method, path, None, expect, revision=self.revision)
        else:
            reply = self.call(method, path, {"revision": self.revision} | body, expect)
        assert expect == 200 or self.text == before
        return reply

    def add(self, path: str, name: str, settings: Json, expect: int = 200, **more: Any) -> Any:
        return self.change("POST", path, expect, name=name, settings=settings, **more)

    def put(self, path: str, expect: int = 200, **keys: Any) -> Any:
        """Send back what a GET gives, with these keys changed; None removes one."""
        return self.change("PUT", path, expect, settings=self.get(path)["settings"] | keys)

    def state(self, consumer: str) -> str:
        return str(self.get("/status")["consumers"][consumer]["state"])
