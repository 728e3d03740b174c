"""Small files at a path or an ftp:// URL. No message shows a password."""

import ftplib
import netrc
import os
import posixpath
import re
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from io import BytesIO
from pathlib import Path
from urllib.parse import unquote, urlsplit

from dlio.atomic import write_atomically
from dlio.encoding import decode_text
from dlio.errors import DlioError, UsageError, failed, gist
from dlio.storage.file_system.folders import nearest_existing

Place = str | os.PathLike[str]

_LARGEST_BYTES = 16 << 20
_TIMEOUT_SECONDS = 60
_NO_BREAK_SPACE = "\N{NO-BREAK SPACE}"


def is_url(place: Place) -> bool:
    return bool(re.match(r"[A-Za-z][\w+]+:/", os.fspath(place)))


def shown(place: Place) -> str:
    """Return a place's name for messages, logs and results: a URL loses its user and password."""
    return re.sub(r"(?s)(?<=:)(/+).*@", r"\1", os.fspath(place)) if is_url(place) else os.fspath(place)


@contextmanager
def _server(place: Place, action: str, kind: type[DlioError]) -> Iterator[tuple[ftplib.FTP, str]]:
    try:
        url = urlsplit(os.fspath(place))
        host = url.hostname
        port = url.port
        path = unquote(url.path[1:])
        if url.scheme != "ftp" or not host or not path or url.query or url.fragment or "@" in url.path:
            raise ValueError
    except ValueError:  # its text may hold part of the password
        raise UsageError(
            f"{shown(place)} should be a path, or look like ftp://USER:PASSWORD@HOST:PORT/FILE. "
            "In a password or a file's name, write @ / ? # [ as %40 %2F %3F %23 %5B."
        ) from None
    user = unquote(url.username or "")
    password = unquote(url.password or "")
    try:
        with suppress(FileNotFoundError):
            if not password and (known := netrc.netrc().authenticators(host)) and user in ("", known[0]):
                user, _, password = known
        with closing(ftplib.FTP(timeout=_TIMEOUT_SECONDS)) as server:
            server.connect(host, port or ftplib.FTP_PORT)
            server.login(user, password)
            yield server, path
    except netrc.NetrcParseError:  # its text may hold a password too
        raise UsageError("cannot read ~/.netrc. Check its form, and that only you may read it.") from None
    except (OSError, EOFError, ValueError, ftplib.Error) as error:
        raise kind(
            f"cannot {action} {shown(place)}: {gist(error)}. Check the server, the login and the path."
        ) from None


def read_bytes(place: Place) -> bytes:
    if is_url(place):
        with _server(place, "read", UsageError) as (server, path):
            server.voidcmd("TYPE I")
            with server.transfercmd(f"RETR {path}") as connection, connection.makefile("rb") as stream:
                data = stream.read(_LARGEST_BYTES + 1)
            if len(data) <= _LARGEST_BYTES:
                server.voidresp()  # the server's final reply is the only sign that the file is complete
    else:
        try:
            with open(place, "rb") as file:
                data = file.read(_LARGEST_BYTES + 1)
        except OSError as error:
            raise UsageError(str(failed("read", place, error))) from None
    if len(data) > _LARGEST_BYTES:
        raise UsageError(f"{shown(place)} exceeds the limit of 16 MiB.")
    return data


def check_destination(place: Place | None) -> None:
    """Check now that a file can be written there, since it will be written only after hours of work."""
    if not place:
        return
    if not is_url(place):
        folder = nearest_existing(Path(place).expanduser().parent)
        try:
            tempfile.TemporaryFile(dir=folder).close()
        except OSError:
            raise UsageError(f"cannot write {shown(place)}: {folder} is not a folder that you may write to.") from None
        return
    with _server(place, "write", UsageError) as (server, path):
        if path.endswith("/"):
            raise UsageError(f"{shown(place)} is a folder. Add the file's name.")
        if remote := posixpath.dirname(path):
            server.cwd(remote)


def read_text(place: Place, warnings: list[str]) -> str:
    """Return the text of a sweep's or a hosts' file.

    Text that was pasted from a web page has no-break spaces, which YAML, JSON and XML do not take for spaces.
    """
    text = decode_text(read_bytes(place))
    if _NO_BREAK_SPACE in text:
        line = text.count("\n", 0, text.index(_NO_BREAK_SPACE)) + 1
        warnings.append(f"{shown(place)} has no-break spaces, the first in line {line}. They are read as spaces.")
    return text.replace(_NO_BREAK_SPACE, " ")


def write_text(place: Place, text: str) -> None:
    """Write a file, which takes the place of an earlier one only when it is whole."""
    if not is_url(place):
        write_atomically(Path(place), text)
        return
    with _server(place, "write", DlioError) as (server, path):
        draft = posixpath.join(posixpath.dirname(path), f"dlio-{os.urandom(4).hex()}.part")
        server.storbinary(f"STOR {draft}", BytesIO(text.encode()))
        try:
            server.rename(draft, path)
        except ftplib.error_perm:  # a server may allow uploads and no more, or rename onto no file that exists
            server.storbinary(f"STOR {path}", BytesIO(text.encode()))
            with suppress(ftplib.error_perm):
                server.delete(draft)
