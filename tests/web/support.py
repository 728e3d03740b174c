"""The application in this process, and the real command with a browser."""

import json
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from werkzeug.test import Client

from dlio.errors import UsageError
from dlio.web.jobs import Jobs
from dlio.web.server import create_app
from tests.support import BIN

TOKEN = "f" * 48
DESKTOP = {"viewport": {"width": 1280, "height": 800}}
# It reads nothing, and its steps take as long as a test wants.
QUICK = "reader: {data_loader: synthetic}\ntrain: {total_training_steps: 3}\n"
ENDLESS = "reader: {data_loader: synthetic}\ntrain: {duration: 200, computation_time: 0.01}\n"


class Api:
    """Calls the application as its page does. `heard` has all that it has answered."""

    def __init__(self, root="."):
        self.client = Client(create_app(Path(root).resolve(), TOKEN))
        self.heard = ""

    def call(self, path, **body):
        response = self.client.open(f"/{TOKEN}/api/{path}", method="POST" if body else "GET", json=body or None)
        self.heard += response.text
        return response.json

    def refusal(self, path, **body):
        return self.call(path, **body)["refused"]

    def draft(self, name, source="file"):
        """Return the address of a new draft."""
        return f"drafts/{self.call('drafts', source=source, name=name)['id']}"

    def written(self, name, text):
        Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return self.draft(name)

    def set(self, draft, values, entry=0):
        view = self.call(draft, action="set", values=values, entry=entry)
        assert not view["refusal"]
        return view

    def run(self, draft):
        return self.call(f"{draft}/run", now=True)["id"]

    def news(self, job):
        return self.call(f"jobs/{job}/news", log=0)

    def wait(self, job, until=lambda news: news["job"]["phase"] not in ("waiting", "running", "stopping")):
        deadline = time.monotonic() + 120
        while not until(news := self.news(job)):
            assert time.monotonic() < deadline, news
            time.sleep(0.1)
        return news


def end_jobs(root):
    jobs = Jobs(Path(root).resolve())
    while jobs.held_locks():
        for job in jobs.summaries():
            with suppress(UsageError):  # It is only just starting.
                jobs.stop(job["id"])
        time.sleep(0.1)


@contextmanager
def served(folder):
    """Yield the address of `dlio serve`."""
    with subprocess.Popen([BIN / "dlio", "serve", folder, "--port=0", "--json"], stdout=subprocess.PIPE) as server:
        try:
            printed = b""
            while not printed.endswith(b"}\n"):
                printed += server.stdout.readline() or b"no address}\n"
            yield json.loads(printed)["url"]
        finally:
            server.terminate()
    assert server.returncode == 0


@contextmanager
def visited(browser, url, **device):
    """Yield a page of the application. It may log nothing, open no dialog, and ask only its own server."""
    heard = []
    origin = "/".join(url.split("/")[:3])
    with browser.new_page(reduced_motion="reduce", **device) as page:  # A spinner would keep a core busy.
        page.set_default_timeout(120_000)
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda what: heard.append(str(what)))
        page.on("request", lambda request: origin in request.url or heard.append(request.url))
        page.goto(url)
        yield page
    assert not heard
