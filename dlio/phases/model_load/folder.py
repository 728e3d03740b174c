"""Decides whether a folder is read as it is or gets a generated model, and which of its files dlio may remove."""

import os
import re
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from dlio._native.meter import Meter
from dlio._native.paths import ListedPaths
from dlio.errors import DamagedError, UsageError
from dlio.phases.model_load.architecture import CONFIG, HEADER_START, INDEX, VERSION, GeneratedModel
from dlio.phases.model_load.discovery import SUFFIX, holds_a_model, is_one_file, mark_of, names_in, read_json
from dlio.storage.backend import Backend
from dlio.storage.leases import Leases

LOCK = ".dlio-model.lock"  # It is there from the start of generation until the model is whole.
_SHARD_NAME = re.compile(r"model-\d{5,}-of-\d{5,}\.safetensors")


class FolderState(NamedTuple):
    """What a run has to do before it can load."""

    generates: bool = False
    stale: tuple[str, ...] = ()  # the paths of an earlier generated model, whole or not, with its index first


class ModelFolder:
    """The place that `model_load.folder` names."""

    def __init__(self, backend: Backend, place: str) -> None:
        self.backend = backend
        self.place = place

    def path(self, name: str) -> str:
        return os.path.join(self.place, name)

    def leases(self) -> Leases:
        """Return the readers of a generated model. A user's folder gets no lease, since that is a file."""
        folder = os.path.dirname(self.place) if is_one_file(self.backend, self.place) else self.place
        return Leases(self.backend, folder or ".", "model", os.path.join(folder, INDEX))

    def _has_marked_header(self, path: str, *, unfinished: bool) -> bool:
        size = self.backend.size(path)
        if not size:  # A killed run may have made the file and written nothing.
            return size == 0 and unfinished
        opener = self.backend.file_opener(ListedPaths([path]), None)
        try:
            return opener.open(0, size, Meter()).read_at(8, len(HEADER_START)).tobytes() == HEADER_START
        finally:
            opener.close()

    def _is_generated(self, name: str, *, unfinished: bool) -> bool:
        """A real Llama has files of the very same names, so only the content can tell."""
        if name in (INDEX, CONFIG):
            with suppress(DamagedError):
                return mark_of(read_json(self.backend, self.path(name))) is not None
        return bool(_SHARD_NAME.fullmatch(name)) and self._has_marked_header(self.path(name), unfinished=unfinished)

    def _example_file(self) -> str | None:
        """Return a safetensors file below the folder if one is soon found, or else any file."""
        below = self.backend.paths_below(self.place, lambda inner: os.path.basename(inner) != "lost+found")
        visible = (path for path in below if not os.path.basename(path).startswith("."))
        some = list(islice(visible, 1000))
        return next((path for path in some if path.endswith(SUFFIX)), some[0] if some else None)

    def _no_model(self, example: str) -> UsageError:
        if example.endswith(SUFFIX):
            remedy = f"Did you mean model_load.folder={os.path.dirname(example)}?"
        else:
            remedy = "Set model_load.folder to a folder of safetensors files, or to an empty one for a generated model."
        return UsageError(f"{self.place} has no safetensors file of its own, and is not empty ({example}). {remedy}")

    def survey(self, wanted: GeneratedModel | None) -> FolderState:
        """Return what has to be done for the `wanted` model, or for whichever is there if the keys describe none."""
        backend = self.backend
        if is_one_file(backend, self.place):
            if backend.size(self.place) is None:
                raise UsageError(f"model_load.folder is {self.place}, but there is no such file.")
            return FolderState()
        if not backend.is_folder(self.place) and backend.size(self.place) is not None:
            raise UsageError(
                f"model_load.folder is {self.place}, which is not a folder, a safetensors file or an index."
            )
        names = names_in(backend, self.place)
        mark = mark_of(read_json(backend, self.path(INDEX))) if INDEX in names else None
        if INDEX in names and (mark is None or wanted is None or mark == wanted.recipe):
            return FolderState()  # It is a user's model, or a generated one that suits.
        if mark is not None and mark.get("version") != VERSION:
            raise UsageError(
                f"{self.path(INDEX)} has version {mark.get('version')!r}, and this dlio writes version {VERSION}. "
                "Upgrade dlio, or choose another model_load.folder."
            )
        unfinished = backend.size(self.path(LOCK)) is not None
        foreign = next((name for name in names if not self._is_generated(name, unfinished=unfinished)), None)
        if foreign and (mark is not None or unfinished):
            raise UsageError(
                f"{self.place} has a generated model that this run would replace, but dlio did not write {foreign}. "
                "Choose another model_load.folder."
            )
        if holds_a_model(names) and not unfinished and mark is None:
            return FolderState()  # It is a user's model with no index.
        if (foreign or not names) and (example := self._example_file() or foreign):
            raise self._no_model(example)
        if wanted is None:
            found = "has no safetensors file" if backend.may_exist(self.place) else "does not exist"
            if unfinished:
                found = "holds a generated model that is not whole"
            raise UsageError(
                f"{self.place} {found}. Set model_load.folder to a model's folder, or set model.num_layers to "
                "generate one, as the preset load_llama3_8b does."
            )
        return FolderState(True, tuple(self.path(name) for name in sorted(names, key=lambda name: name != INDEX)))
