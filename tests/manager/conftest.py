import os
from contextlib import ExitStack

import pytest

from testbed.browser import Manager, chromium
from testbed.host import MissingToolError


# Playwright holds its thread's event loop, so it must not outlive these modules.
@pytest.fixture(scope="module")
def browser():
    with ExitStack() as stack:
        try:
            yield stack.enter_context(chromium())
        except MissingToolError as error:
            if os.environ.get("CI") == "true":
                raise
            pytest.skip(str(error))


@pytest.fixture
def manager(browser, forebay, tmp_path, request):
    """A tab for `forebay`. A console error or a request to another host fails the test."""
    manager = Manager(browser, forebay, *getattr(request, "param", []))
    yield manager
    # Kept only when the test has failed.
    (tmp_path / "last-screen.txt").write_text(manager.page.locator("body").inner_text())
    manager.page.close()
    assert manager.faults == []
