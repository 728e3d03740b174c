"""The account of a data folder: what each file is to a run, and how many bytes that comes to."""

from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dlio._native.columns import Ints


class Role(IntEnum):
    """What a file is to a run."""

    DATA = 0  # It holds samples, or an index without which they cannot be read.
    LABEL = 1  # It says something of each sample, as a caption does.
    SIDECAR = 2  # It describes the dataset or a shard, as a README does.
    OTHER_SPLIT = 3
    LEFTOVER = 4  # A tool left it behind, or it repeats another file.
    UNKNOWN = 5  # It may be data, and is not read.


Roles = NDArray[np.int8]  # a `Role` for each file


class Amount(NamedTuple):
    """Some files, and their size."""

    files: int = 0
    bytes: int = 0

    def plus(self, other: "Amount") -> "Amount":
        return Amount(self.files + other.files, self.bytes + other.bytes)


class Account(NamedTuple):
    """All files under a data folder, by their roles."""

    amounts: Mapping[Role, Amount] = {}
    unread: Amount = Amount()  # of the data: files beyond dataset.num_files_train, and arrays that no epoch reads

    @classmethod
    def of(cls, roles: Roles, sizes: Ints) -> "Account":
        """Add up the files. A negative size is that of a file which is gone."""
        masks = ((role, roles == role) for role in Role)
        return cls({role: Amount(int(mask.sum()), int(sizes.sum(where=mask & (sizes > 0)))) for role, mask in masks})

    def amount(self, role: Role) -> Amount:
        return self.amounts.get(role, Amount())

    def with_unread(self, more: Amount) -> "Account":
        return self._replace(unread=self.unread.plus(more))

    @property
    def passed_over(self) -> Amount:
        """All that a run does not read."""
        total = self.unread
        for role in set(Role) - {Role.DATA}:
            total = total.plus(self.amount(role))
        return total
