"""The system's Chromium, headless, with no way to a network."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest


@contextmanager
def chromium():
    path = shutil.which("chromium-headless-shell") or shutil.which("chromium")
    if not path:
        pytest.skip("there is no Chromium")
    from playwright.sync_api import sync_playwright

    quiet = ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=quiet)


@contextmanager
def opened(browser, file):
    """Yield the page once it is drawn. It may raise no error, log nothing and ask for nothing."""
    url = Path(file).absolute().as_uri()
    heard = []
    with browser.new_page(offline=True) as page:
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda what: heard.append(str(what)))
        page.on("request", lambda request: heard.append(request.url))
        page.goto(url)
        assert heard == [url], heard
        page.wait_for_selector("body[aria-busy=false]")
        yield page
        assert heard == [url], heard
