"""Files as they are being edited. Each is a private file in `.dlio-drafts/`, so it outlives a page and a server."""

import hashlib
import json
import os
import re
import stat
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dlio.atomic import create, replace_file, write_atomically
from dlio.compat.dli.editing import LAYOUTS
from dlio.documents import Model, means
from dlio.errors import UsageError
from dlio.web.documents import SUFFIXES, Kind, check_saving, kind_of, read_document
from dlio.web.file_text import decoded
from dlio.web.folder import inside, name_in, sweep_folder
from dlio.web.masking import Masks, has_secret
from dlio.workload.lookup import preset_names

_FOLDER = ".dlio-drafts"
_UNTOUCHED_SECONDS = 7 * 86400  # A draft with no edit in it is removed after so long.


class ConflictError(UsageError):
    """Going on would replace or disturb something that the user may not know of, so the page asks first."""


class Draft(Model):
    """A file's text with the edits that are not saved yet."""

    version: int = means("Of this format.", default=1)
    id: str = means("The name of its own file.")
    kind: Kind = means("What the file is.")
    name: str = means("The file, from the served folder. Until it is saved, a suggestion.")
    text: str = means("With the edits. Lines end in a line feed.")
    original: str = means("Without them.")
    digest: str | None = means("Of the file's bytes when it was opened or saved, or `null` if never.", default=None)
    revision: str = means("Tells whether the text has changed since a page showed it.", default="")
    stores: list[str] = means("The object stores that the user has let a plan contact.", factory=list)
    encoding: str = means("In which to save it.", default="utf-8")
    crlf: bool = means("Whether the file's lines end in a carriage return too.", default=False)
    notes: list[str] = means("What the command that made it had to say.", factory=list)
    options: dict[str, str] = means("What the user chose for running it, such as the ranks.", factory=dict)
    secrets: dict[str, str] = means("By the tags that the page has in their place.", factory=dict)

    @property
    def masks(self) -> Masks:
        return Masks(self.secrets)

    @property
    def is_edited(self) -> bool:
        return self.text != self.original

    @property
    def is_xml(self) -> bool:
        return self.kind in LAYOUTS


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _take_file(draft: Draft, data: bytes) -> None:
    """Make a draft hold what a file does."""
    text, draft.encoding = decoded(data)
    draft.text = text.replace("\r\n", "\n")
    draft.original = draft.text
    draft.crlf = draft.text != text
    draft.digest = _digest(data)
    draft.revision = os.urandom(8).hex()


def _encoded(draft: Draft, *, is_own: bool) -> bytes:
    text = draft.text.replace("\n", "\r\n") if draft.crlf else draft.text
    try:
        return text.encode(draft.encoding)
    except UnicodeEncodeError as error:
        if is_own:
            raise UsageError(
                f"{draft.name} is in {draft.encoding}, which has no {text[error.start]!r}. "
                "Save it under another name, which writes UTF-8."
            ) from None
        return text.encode(errors="replace")


class Drafts:
    """The drafts of one served folder."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._lock = threading.RLock()

    def _path(self, draft_id: str) -> Path:
        if not re.fullmatch(r"[0-9a-f]{16}", draft_id):
            raise UsageError(f"{draft_id} is no draft.")
        return inside(self._root, f"{_FOLDER}/{draft_id}.json")

    def _store(self, draft: Draft) -> Draft:
        path = self._path(draft.id)
        if not path.parent.exists():
            path.parent.mkdir(0o700)
            write_atomically(path.with_name(".gitignore"), "*\n")
        replace_file(path, json.dumps(draft.to_json()).encode(), 0o600)
        return draft

    def read(self, draft_id: str) -> Draft:
        try:
            return Draft.from_json(json.loads(self._path(draft_id).read_bytes()))
        except (FileNotFoundError, ValueError):
            raise UsageError("this draft has been discarded. Open the file again.") from None

    def all(self) -> list[Draft]:
        """Return the drafts, the newest first."""
        found = []
        with self._lock:
            for path in sorted(self._root.glob(f"{_FOLDER}/*.json"), key=os.path.getmtime, reverse=True):
                with suppress(UsageError):
                    draft = self.read(path.stem)
                    if not draft.is_edited and time.time() - path.stat().st_mtime > _UNTOUCHED_SECONDS:
                        path.unlink()
                    else:
                        found.append(draft)
        return found

    @contextmanager
    def editing(self, draft_id: str) -> Iterator[Draft]:
        """Yield a draft, and store it if the block changes it and raises nothing."""
        with self._lock:
            draft = self.read(draft_id)
            before = draft.to_json()
            yield draft
            if draft.to_json() != before:
                self._store(draft)

    def new(self, kind: Kind, stem: str, text: str, notes: list[str] | None = None) -> Draft:
        """Begin a file that does not exist yet."""
        stem = re.sub(r"[^\w.-]+", "-", stem).strip(".-")[:80] or kind
        suffix = ".xml" if kind in LAYOUTS else ".yaml"
        name = stem + suffix
        number = 1
        # A sweep runs in a folder of its name, saved or not. In another's folder it would hide that one's runs.
        taken = {draft.name for draft in self.all() if draft.kind != "workload" and kind != "workload"}
        while name in taken or any(os.path.lexists(self._root / path) for path in (name, sweep_folder(name))):
            number += 1
            name = f"{stem}-{number}{suffix}"
        draft = Draft(id=os.urandom(8).hex(), kind=kind, name=name, text=text, original=text, notes=notes or [])
        return self._store(draft)

    def open(self, name: str) -> Draft:
        """Return the draft of a file: the one with edits if there is one, and else the file as it is now."""
        path = inside(self._root, name)
        data = read_document(path) if path.suffix in SUFFIXES else b""
        kind = kind_of(decoded(data)[0])
        if not kind:
            raise UsageError(f"{name} is not a workload, a sweep or one of DLI's files.")
        name = name_in(self._root, path)
        with self._lock:
            earlier = next((draft for draft in self.all() if draft.digest and draft.name == name), None)
            if earlier and (earlier.is_edited or earlier.digest == _digest(data)):
                return earlier
            draft_id = earlier.id if earlier else os.urandom(8).hex()
            options = earlier.options if earlier else {}
            draft = Draft(id=draft_id, kind=kind, name=name, text="", original="", options=options)
            _take_file(draft, data)
            return self._store(draft)

    def catch_up(self, draft: Draft) -> None:
        """Have a draft with no edits follow its file, if another program has changed that."""
        if draft.digest and not draft.is_edited:
            with suppress(UsageError, OSError):
                data = read_document(inside(self._root, draft.name))
                if _digest(data) != draft.digest and kind_of(decoded(data)[0]) == draft.kind:
                    _take_file(draft, data)

    def discard(self, draft_id: str) -> None:
        with self._lock:
            self._path(draft_id).unlink(missing_ok=True)

    def is_saved(self, draft: Draft) -> bool:
        """Return whether the file holds just what the draft does."""
        with suppress(UsageError, OSError):
            return not draft.is_edited and _digest(read_document(inside(self._root, draft.name))) == draft.digest
        return False

    def _target(self, draft: Draft, name: str) -> Path:
        path = inside(self._root, os.path.expanduser(name))
        is_json = draft.text.lstrip().startswith("{")
        suffixes = (".xml",) if draft.is_xml else (".yaml", ".yml", ".json") if is_json else (".yaml", ".yml")
        if path.suffix not in suffixes or any(part.startswith(".") for part in path.relative_to(self._root).parts):
            raise UsageError(
                f"the name should end in {' or '.join(suffixes)}, and have no part that begins with a dot."
            )
        if not name.isprintable() or (path.exists() and not path.is_file()):
            raise UsageError(f"{name!r} cannot be a file's name.")
        if path.stem in preset_names() and not path.exists():
            raise UsageError(
                f"{path.name} would hide the preset {path.stem} from the files beside it. Choose another name."
            )
        return path

    def save(self, draft: Draft, name: str, *, replace: bool) -> None:
        """Write the file. Unless asked to `replace` it, only the one that the draft was made from is replaced."""
        path = self._target(draft, name)
        name = name_in(self._root, path)
        is_own = bool(draft.digest) and name == draft.name
        if draft.kind == "workload":
            check_saving(self._root, draft.name, name, draft.text)
        data = _encoded(draft, is_own=is_own)
        private = has_secret(draft.text)
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            create(path, data, private=private)
        elif replace or (is_own and _digest(read_document(path)) == draft.digest):
            if not os.access(path, os.W_OK):
                raise UsageError(f"{name} is read-only. Save it under another name.")
            gains_secret = private and not (is_own and has_secret(draft.original))
            replace_file(path, data, stat.S_IMODE(path.stat().st_mode) & (0o700 if gains_secret else 0o777))
        else:
            raise ConflictError(f"{name} has changed since you opened it." if is_own else f"{name} exists.")
        draft.name = name
        draft.original = draft.text
        draft.encoding = decoded(data)[1]
        draft.digest = _digest(data)
