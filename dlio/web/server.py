"""Puts the application together: the guards, the routes, the answers to errors, and the HTTP server."""

import logging
import socket
from pathlib import Path
from typing import Any

from flask import Flask, Response
from waitress import server
from werkzeug.exceptions import HTTPException

from dlio.errors import DlioError, failed
from dlio.web import routes
from dlio.web.drafts import ConflictError
from dlio.web.folder import OutsideError
from dlio.web.guards import Guard

_THREADS = 16  # Most of them only wait for a command.
_LARGEST_REQUEST_BYTES = 8 << 20


def _refusal(error: Exception) -> tuple[Response, int]:
    if isinstance(error, HTTPException):
        return routes.answer({"refused": error.description}), error.code or 500
    if isinstance(error, OSError):
        error = failed("use", error.filename or "a file", error)
    # A user's mistake is an answer like any other. With a status of 400, browsers would log it as a fault of the page.
    status = 403 if isinstance(error, OutsideError) else 200
    return routes.answer({"refused": str(error), "is_conflict": isinstance(error, ConflictError)}), status


def create_app(root: Path, token: str) -> Guard:
    """Return the WSGI application that serves `root` below `/TOKEN/`."""
    app = Flask("dlio.web")
    served = app.extensions["dlio"] = routes.ServedFolder(root)
    app.register_blueprint(routes.blueprint)
    for kind in (DlioError, OSError, HTTPException):
        app.register_error_handler(kind, _refusal)
    return Guard(app, token, served.reports.page_of)


def create_server(root: Path, token: str, listener: socket.socket) -> Any:
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # It warns of every request that has to wait.
    return server.create_server(
        create_app(root, token),
        sockets=[listener],
        threads=_THREADS,
        max_request_body_size=_LARGEST_REQUEST_BYTES,
        channel_request_lookahead=1,  # so that a request can tell that its page has stopped waiting
        ident="dlio",
    )
