"""A dataset that its maker will remove, with `dataset.keep_files=false`, unless another run is reading it by then.

A notice beside the manifest says that it is such a one. Only then do readers take leases, so they write nothing beside
any other dataset.
"""

import json
from contextlib import ExitStack

from dlio.errors import DlioError
from dlio.storage.backend import Backend
from dlio.storage.leases import Leases
from dlio.storage.processes import has_ended, process_in, this_process


class TemporaryMarker:
    """Says that one split in one folder will be removed by the run that made it."""

    def __init__(self, backend: Backend, folder: str, split: str) -> None:
        self._backend = backend
        self._folder = folder
        self._path = f"{folder}/.dlio-temporary-{split}.json"
        self._leases = Leases(backend, folder, split, self._path)

    def _maker(self) -> dict[str, object] | None:
        if not self._backend.may_exist(self._path):  # If the path is bad, discovery will say what is wrong with it.
            return None
        found = self._backend.find(self._path)
        return process_in(found.data) if found else None

    def _stands(self) -> bool:
        maker = self._maker()
        return maker is not None and not has_ended(maker)

    def post(self) -> None:
        self._backend.put(self._path, json.dumps(this_process() | {"version": 1}).encode())

    def withdraw(self) -> str | None:
        """Take the notice down, if there is one. Return why the dataset must stay, if it must."""
        if self._maker() is None:
            return None
        reader = self._leases.reader()
        self._backend.delete([self._path])
        self._leases.clear()
        return reader

    def _cannot_hold(self, error: DlioError) -> DlioError:
        return DlioError(
            f"the dataset in {self._folder} will be removed by the run that made it with dataset.keep_files=false, "
            f"and this run cannot ask it to wait: {error} Generate a dataset to keep. "
            f"If that run was killed, remove {self._path}."
        )

    def hold(self, stack: ExitStack) -> None:
        """Keep the dataset from its maker until the stack closes."""
        if self._stands():
            stack.callback(self._leases.release)
            try:
                self._leases.take()
            except DlioError as error:
                raise self._cannot_hold(error) from None

    def keep(self) -> None:
        """Keep the dataset from its maker for good."""
        if self._stands():
            self._leases.take_for_good()
