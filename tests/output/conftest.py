import shutil

import pytest

QUIET_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def page():
    """One for all tests, since opening another costs more than most of them do."""
    playwright = pytest.importorskip("playwright.sync_api", reason="the report's tests need playwright")
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if path is None:
        pytest.skip("the report's tests need chromium on PATH")
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=path, args=QUIET_FLAGS).new_page()
        page.set_default_timeout(120_000)
        yield page


@pytest.fixture
def visit(page):
    """Opens a report. It must log nothing, open no dialog and fetch nothing but itself."""
    complaints, requests, opened = [], set(), set()
    listeners = {
        "console": lambda message: complaints.append(message.text),
        "pageerror": lambda error: complaints.append(str(error)),
        "dialog": lambda dialog: (complaints.append(dialog.message), dialog.dismiss()),
        "request": lambda request: requests.add(request.url.partition("#")[0]),
    }
    for event, listener in listeners.items():
        page.on(event, listener)

    def open_it(path, fragment="", width=1280):
        opened.add(path.as_uri())
        page.set_viewport_size({"width": width, "height": 800})
        page.goto(path.as_uri() + fragment)
        return page

    yield open_it
    page.goto("about:blank")
    for event, listener in listeners.items():
        page.remove_listener(event, listener)
    assert complaints == []
    assert requests == opened
