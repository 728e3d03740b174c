"""The system's Chromium, headless, with no way to a network."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

PHONE = {"viewport": {"width": 360, "height": 740}, "is_mobile": True, "has_touch": True}


@contextmanager
def chromium():
    path = shutil.which("chromium-headless-shell") or shutil.which("chromium")
    if not path:
        pytest.skip("there is no Chromium")
    from playwright.sync_api import sync_playwright

    only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    quiet = ["--disable-background-networking", "--disable-component-update", only_loopback]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=quiet)


@contextmanager
def opened(browser, file, **device):
    """Yield the page once it is drawn. It may raise no error, log nothing and ask for nothing but itself."""
    url = Path(file).absolute().as_uri()
    heard = []
    with browser.new_page(offline=True, **device) as page:
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda what: heard.append(str(what)))
        page.on("request", lambda request: heard.append(request.url))
        page.goto(url)
        assert heard == [url], heard
        page.wait_for_selector("body[aria-busy=false]")
        yield page
        assert {what.partition("#")[0] for what in heard} <= {url, "about:blank"}, heard
