"""The index of tables that are read by groups. Offsets are into a file's decoded rows, as if they lay end to end."""

from dlio._native.columns import Bytes, Ints
from dlio._native.parquet import Rows
from dlio._native.paths import Paths
from dlio.formats.base import DecodeTask, GroupedIndex, Layouts
from dlio.formats.recipe import Recipe
from dlio.formats.tables.generated import compare_generated
from dlio.formats.tables.groups import Groups
from dlio.workload.loader_settings import LoaderSettings


class TableIndex(GroupedIndex):
    """Reads and decodes one row group, or a few record batches, at a time."""

    def __init__(self, paths: Paths, file_bytes: Ints, layouts: Layouts, settings: LoaderSettings) -> None:
        super().__init__(paths, file_bytes, layouts, settings)
        self.samples_per_chunk = max(layout.detail.most_rows if layout.count else 1 for layout in layouts)
        self._read_bytes = self.total(lambda layout: layout.detail.read_bytes if layout.count else 0)
        self.read_share = self._read_bytes / int(file_bytes.sum())

    def own_bytes(self) -> float:
        return self._read_bytes / self.samples

    def _groups(self, file: int) -> Groups:
        groups: Groups = self.layout(file).detail
        return groups

    def group_bounds(self, file: int) -> Ints:
        layout = self.layout(file)
        rows: Ints = layout.detail.first_rows
        return rows * layout.stride if layout.bounds is None else layout.bounds[rows]

    def group_requests(self, file: int, group: int) -> Ints:
        return self._groups(file).requests(file, group)

    def decode_group(self, file: int, group: int, requests: Ints, raw: Bytes) -> Rows:
        return self._groups(file).rows(self.paths[file], group, requests, raw, verify=self.verify)

    def decode_generated(self, job: DecodeTask, recipe: Recipe) -> None:
        self.decode(job)
        compare_generated(self, job, recipe)
