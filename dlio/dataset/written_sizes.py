"""The sizes of generated files, as their writers know them. A stat would make some network clients cache each file."""

import threading
from array import array

import numpy as np

from dlio.cluster import Cluster


class WrittenSizes:
    """The sizes of the files that one rank wrote. Only those that differ from its first file's take memory."""

    def __init__(self) -> None:
        self._usual: int | None = None  # the size of the first file
        self._others = array("q")  # a file and its size, for each that differs
        self._lock = threading.Lock()

    def note(self, files: range, sizes: list[int]) -> None:
        """Any thread may call this."""
        with self._lock:
            if self._usual is None:
                self._usual = sizes[0]
            for file, size in zip(files, sizes, strict=True):
                if size != self._usual:
                    self._others.extend((file, size))

    def of_all_ranks(self, count: int, cluster: Cluster) -> int | list[int]:
        """Return the size of each of `count` files, or one number if all have it. Every rank calls this.

        The files were dealt to the ranks in turn, or rank 0 finished them all.
        """
        ranks = [(usual, others) for usual, others in cluster.gather((self._usual, self._others)) if usual is not None]
        usual_sizes = [usual for usual, _ in ranks]
        if len(set(usual_sizes)) == 1 and not any(others for _, others in ranks):
            return usual_sizes[0]
        sizes = np.resize(usual_sizes, count)
        for _, others in ranks:
            sizes[others[::2].tolist()] = others[1::2].tolist()
        listed: list[int] = sizes.tolist()
        return listed
