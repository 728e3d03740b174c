"""The index of tables that are read by groups. Offsets are into a file's decoded rows, as if they lay end to end."""

from dlio._native.columns import FILE, ROW, Ints
from dlio._native.paths import Paths
from dlio._native.rows import Rows
from dlio.errors import CorruptDataError, damaged
from dlio.formats.base import DecodeTask, GroupedFile, GroupedIndex, GroupTask, Layouts
from dlio.formats.recipe import Recipe
from dlio.formats.tables.generated import compare_generated
from dlio.formats.tables.groups import Groups, TableFile
from dlio.workload.loader_settings import LoaderSettings


class _OpenTable(GroupedFile):
    def __init__(self, index: "TableIndex", number: int) -> None:
        layout = index.layout(number)
        path = index.paths[number]
        self._number = number
        self._groups: Groups = layout.detail
        self.first_rows = self._groups.first_rows
        self.bounds = self.first_rows * layout.stride if layout.bounds is None else layout.bounds[self.first_rows]
        self.known_damage = {group: damaged(path, offset, reason) for group, offset, reason in self._groups.damage}
        self._file = TableFile(path, int(index.file_bytes[number]), self.bounds, index.verify)

    def requests(self, groups: range) -> Ints:
        return self._groups.requests(self._number, groups)

    def decode(self, task: GroupTask) -> list[Rows]:
        try:
            return self._groups.rows(task, self._file)
        except CorruptDataError as error:
            raise damaged(self._file.path, error.offset, error.reason) from None


class TableIndex(GroupedIndex):
    """Reads and decodes whole row groups, or a few record batches at a time."""

    def __init__(self, paths: Paths, file_bytes: Ints, layouts: Layouts, settings: LoaderSettings) -> None:
        super().__init__(paths, file_bytes, layouts, settings)
        self.samples_per_chunk = max(layout.detail.most_rows if layout.count else 1 for layout in layouts)
        self._read_bytes = self.total(lambda layout: layout.detail.read_bytes if layout.count else 0)
        self.read_share = self._read_bytes / max(1, int(file_bytes.sum()))
        self._has_damage = any(layout.count and layout.detail.damage for layout in layouts.kinds)
        if self._has_damage and settings.reader.on_error != "skip":
            file = next(file for file, layout in enumerate(layouts) if layout.count and layout.detail.damage)
            raise next(iter(self.groups_of(file).known_damage.values()))

    def own_bytes(self) -> float:
        return self._read_bytes / self.samples

    def groups_of(self, file: int) -> GroupedFile:
        return _OpenTable(self, file)

    def decode(self, job: DecodeTask) -> None:
        for file in set(job.samples[:, FILE].tolist()) if self._has_damage else ():
            groups: Groups = self.layout(file).detail
            rows = job.samples[:, ROW]
            for group, offset, reason in groups.damage:
                first, end = groups.first_rows[group : group + 2]
                inside = (job.samples[:, FILE] == file) & (first <= rows) & (rows < end)
                if inside.any():
                    raise CorruptDataError(offset, reason, int(inside.argmax()))
        super().decode(job)

    def decode_generated(self, job: DecodeTask, recipe: Recipe) -> None:
        self.decode(job)
        compare_generated(self, job, recipe)
