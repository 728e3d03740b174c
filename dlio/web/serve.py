"""`dlio serve`."""

import argparse
import secrets
import socket
from collections.abc import Sequence
from pathlib import Path

from dlio.cli.arguments import Parser
from dlio.cli.terminal import Terminal
from dlio.documents import Model, means
from dlio.errors import DlioError, UsageError
from dlio.extras import need
from dlio.meters.progress import log

_DEFAULT_PORT = 8350


class _Address(Model):
    """What `dlio serve --json` prints once it listens."""

    schema: int = means("The version of this format.", default=1)
    url: str = means("What to open. It holds the token.")
    port: int = means("On 127.0.0.1.")
    folder: str = means("The folder that is served.")


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} should be a port from 0 to 65535")
    return int(text)


def _describe(address: _Address) -> str:
    tunnel = f"ssh -L {address.port}:127.0.0.1:{address.port} {socket.gethostname()}"
    return (
        f"Open {address.url}\n"
        f"It serves {address.folder}. Whoever has this address can run programs as you, so keep it to yourself.\n"
        f"From another machine, first run: {tunnel}\n"
        "Ctrl-C ends the server. Runs go on without it."
    )


def main(words: Sequence[str], terminal: Terminal) -> None:
    parser = Parser("dlio serve", "Set up, watch and read a study in the browser.", terminal, keys=False)
    add = parser.add_argument
    add("folder", nargs="?", default=".", metavar="FOLDER", help="of the files and the results (default: this one)")
    add("--port", type=_port, default=_DEFAULT_PORT, help="on 127.0.0.1; 0 is any free one (default: %(default)s)")
    options = parser.parse_intermixed_args(words)
    log.setLevel((options.log_level or "info").upper())
    if terminal.cluster.size > 1:
        raise UsageError("dlio serve starts each run's ranks itself. Run it without a launcher.")
    root = Path(options.folder).resolve()
    if not root.is_dir():
        raise UsageError(f"{options.folder} is no folder. Make it, or name another.")
    for package in ("flask", "waitress"):
        need(package, "dlio serve")
    from dlio.web.server import create_server

    try:
        listener = socket.create_server(("127.0.0.1", options.port))
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0]
        raise DlioError(f"cannot listen on port {options.port}: {reason}. Try --port 0, for any free one.") from None
    token = secrets.token_hex(24)
    server = create_server(root, token, listener)
    port = listener.getsockname()[1]
    terminal.answer(_Address(url=f"http://127.0.0.1:{port}/{token}/", port=port, folder=str(root)), _describe)
    server.run()
