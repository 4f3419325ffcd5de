"""The manager in headless Chromium, used by its labels and roles as a person uses it."""

import subprocess
import tomllib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cache
from typing import Any

from playwright.sync_api import (
    Browser,
    ConsoleMessage,
    Locator,
    Page,
    Request,
    expect,
    sync_playwright,
)

from testbed.api import Api
from testbed.forebay import Forebay, Running
from testbed.host import CHECKOUT, LOOPBACK, require
from testbed.waiting import PATIENCE_S

_QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
_MOST_TAB_STOPS = 80


@contextmanager
def chromium() -> Iterator[Browser]:
    program = require("chromium", "install your system's package of that name")
    expect.set_options(timeout=PATIENCE_S * 1000)
    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=program, args=_QUIET)) as browser,
    ):
        yield browser


@cache
def axe_source() -> str:
    require("npm", "install Node.js")
    command = [str(CHECKOUT / "scripts/node"), "cat", "node_modules/axe-core/axe.min.js"]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


class Manager:
    """One browser tab on one node. `faults` gathers what no page may do."""

    def __init__(self, browser: Browser, forebay: Forebay, time_zone: str = "UTC") -> None:
        self.forebay = forebay
        self.api = Api(forebay)
        self.url = f"http://{LOOPBACK}:{self.api.port}/"
        self.faults: list[str] = []
        self.page: Page = browser.new_page(
            viewport={"width": 1440, "height": 900}, timezone_id=time_zone
        )
        self.page.set_default_timeout(PATIENCE_S * 1000)
        self.page.on("console", self._on_console)
        self.page.on("pageerror", lambda error: self.faults.append(f"uncaught: {error.stack}"))
        self.page.on("request", self._on_request)

    def _on_console(self, message: ConsoleMessage) -> None:
        # Chromium logs each refusal too. Those are answers, which the pages show and tests assert.
        is_refusal = any(f"status of {status}" in message.text for status in (400, 401, 403, 409))
        if message.type == "error" and not is_refusal:
            self.faults.append(f"console: {message.text} at {message.location['url']}")

    def _on_request(self, request: Request) -> None:
        if not request.url.startswith((self.url, "data:")):
            self.faults.append(f"a request to {request.url}")

    def serve(self, text: str = "", **tables: object) -> Running:
        """Run the node with this config and a `[server]`, and show the sign-in page."""
        self.api.configure(None, **tables)
        config = self.forebay.dir / "forebay.toml"
        config.write_text(config.read_text() + text)
        running = self.api.start()
        self.page.goto(self.url)
        return running

    def start(self, text: str = "", **tables: object) -> Running:
        """`serve`, and sign in."""
        running = self.serve(text, **tables)
        self.sign_in()
        return running

    def sign_in(self) -> None:
        if self.page.url != self.url:
            self.page.goto(self.url)
        self.field("Token").fill(self.api.token)
        self.press("Sign in")
        self.expect_heading("Overview")

    def rewrite(self, old: str, new: str) -> None:
        """Change the config file behind the manager's back."""
        self.forebay.write(
            "forebay.toml", (self.forebay.dir / "forebay.toml").read_text().replace(old, new)
        )

    def posts(self) -> list[Any]:
        """A list that gains the body of each POST from now on."""
        bodies: list[Any] = []

        def note(request: Request) -> None:
            if request.method == "POST":
                bodies.append(request.post_data_json)

        self.page.on("request", note)
        return bodies

    def open(self, route: str, heading: str) -> None:
        """Go to a screen, such as `/connections`, and wait for it."""
        self.page.goto(f"{self.url}#{route}")
        self.expect_heading(heading)

    def expect_heading(self, text: str) -> None:
        expect(self.page.locator("main > :not([inert]) h1")).to_have_text(text)

    @property
    def front(self) -> Locator:
        """The dialog that is in front, or else the whole page."""
        return self.page.locator("body, dialog[open]").last

    def field(self, label: str) -> Locator:
        return self.front.get_by_label(label, exact=True).and_(
            self.page.locator(":is(input, select, textarea):visible")
        )

    def button(self, name: str) -> Locator:
        return self.front.get_by_role("button", name=name, exact=True)

    def press(self, name: str) -> None:
        self.button(name).click()

    def follow(self, name: str) -> None:
        self.front.get_by_role("link", name=name, exact=True).first.click()

    def choose(self, name: str) -> None:
        """Pick the radio button whose label starts with `name`."""
        self.front.locator("label", has=self.page.get_by_text(name, exact=True)).locator(
            "input:visible"
        ).first.check()

    def unfold(self, title: str) -> None:
        self.front.locator("summary:visible").get_by_text(title, exact=True).first.click()

    def tab(self, name: str) -> None:
        self.page.get_by_role("tab", name=name).click()

    def sees(self, text: str) -> None:
        expect(self.front.get_by_text(text).filter(visible=True).first).to_be_visible()

    def cells(self, table: str) -> Locator:
        return self.front.get_by_role("group", name=table, exact=True).locator("td")

    def tab_to(self, target: Locator) -> None:
        """Press Tab until `target` has the focus, which must show."""
        element = target.element_handle()
        for _ in range(_MOST_TAB_STOPS):
            if element.evaluate("element => element === document.activeElement"):
                expect(target).to_have_css("outline-style", "solid")
                return
            self.page.keyboard.press("Tab")
        raise AssertionError(f"the keyboard does not reach {target}")

    def saved(self) -> dict[str, Any]:
        """The config file as it is now."""
        return tomllib.loads((self.forebay.dir / "forebay.toml").read_text())

    def barriers(self) -> list[str]:
        """What axe finds serious or critical on this screen, in the light and the dark theme."""
        if not self.page.evaluate("'axe' in window"):
            self.page.evaluate(f"() => {{ {axe_source()} }}")
        self.page.emulate_media(color_scheme="dark")
        # Only colours differ between the themes.
        rules = ["color-contrast", "link-in-text-block"]
        found = self._violations("dark", {"runOnly": rules})
        self.page.emulate_media(color_scheme="light")
        return found + self._violations("light", {})

    def _violations(self, theme: str, options: dict[str, Any]) -> list[str]:
        violations = self.page.evaluate(
            "async options => (await axe.run(options)).violations",
            # Preloading would fetch the style sheets again, for rules that do not apply here.
            options | {"resultTypes": ["violations"], "preload": False},
        )
        return [
            f"{self.page.url} {theme}: {violation['id']}: {node['html']} {node['failureSummary']}"
            for violation in violations
            if violation["impact"] in ("serious", "critical")
            for node in violation["nodes"]
        ]
