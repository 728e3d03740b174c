"""A dataset that its maker will remove, with `dataset.keep_files=false`, unless another run is reading it by then.

A notice beside the manifest says that it is such a one. Only then do readers take leases, so they write nothing beside
any other dataset.
"""

import json
import os
from contextlib import ExitStack

from dlio.errors import DlioError
from dlio.storage.leases import Leases, has_ended, process_in, this_process
from dlio.storage.store import Store
from dlio.workload.keys.storage import on_s3


class RemovalNotice:
    """Of one split in one folder."""

    def __init__(self, store: Store, folder: str, split: str) -> None:
        self._store = store
        self._folder = folder
        self._path = f"{folder}/.dlio-temporary-{split}.json"
        self._leases = Leases(store, folder, split, self._path)

    def _maker(self) -> dict[str, object] | None:
        if not on_s3(self._path) and not os.path.exists(self._path):  # discovery says what is wrong with a bad path
            return None
        found = self._store.find(self._path)
        return process_in(found.data) if found else None

    def _stands(self) -> bool:
        maker = self._maker()
        return maker is not None and not has_ended(maker)

    def post(self) -> None:
        self._store.put(self._path, json.dumps(this_process() | {"version": 1}).encode())

    def withdraw(self) -> str | None:
        """Take the notice down, if there is one. Return why the dataset must stay, if it must."""
        if self._maker() is None:
            return None
        reader = self._leases.reader()
        self._store.delete([self._path])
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
