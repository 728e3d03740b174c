"""Lets through only the requests of the page that has the token.

The token is the first part of every path. A cookie would also be sent to every other port of this host.
"""

import hmac
import re
from collections.abc import Callable, Iterable
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from werkzeug.wrappers import Request, Response

# Any port will do, since the near end of an SSH tunnel has one of its own.
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d{1,5})?", re.IGNORECASE)
_REPORTS = "report"  # Below this, each report has an address that opens nothing else.
_HEADERS = {
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
_APP_POLICY = "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
# The sandbox gives a report an origin of its own, so it cannot reach the page around it.
_REPORT_POLICY = (
    "sandbox allow-scripts allow-downloads allow-modals; default-src 'none'; "
    "script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:"
)


def report_address(key: str) -> str:
    return f"/{_REPORTS}/{key}"


class Guard:
    """WSGI middleware. `page_of` returns the HTML of the report that has a key, or None."""

    def __init__(self, app: WSGIApplication, token: str, page_of: Callable[[str], bytes | None]) -> None:
        self._app = app
        self._token = token
        self._page_of = page_of

    def _respond(self, request: Request) -> Response:
        host = request.headers.get("Host", "")
        if not _LOOPBACK.fullmatch(host):
            return Response("dlio serve answers only as 127.0.0.1 or localhost. Use an SSH tunnel.\n", 403)
        if request.headers.get("Origin", f"http://{host}") != f"http://{host}":
            return Response("dlio serve answers only its own page.\n", 403)
        first, slash, rest = request.environ["PATH_INFO"].removeprefix("/").partition("/")
        if first == _REPORTS and (page := self._page_of(rest)):
            return Response(page, mimetype="text/html", headers={"Content-Security-Policy": _REPORT_POLICY})
        if not hmac.compare_digest(first.encode(), self._token.encode()):
            return Response("Open the whole address that `dlio serve` printed. It is new at each start.\n", 401)
        if not slash:
            return Response(status=307, headers={"Location": f"/{first}/"})
        return Response.from_app(self._app, request.environ | {"SCRIPT_NAME": f"/{first}", "PATH_INFO": f"/{rest}"})

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        response = self._respond(Request(environ))
        response.headers.update(_HEADERS)
        response.headers.setdefault("Content-Security-Policy", _APP_POLICY)
        return response(environ, start_response)
