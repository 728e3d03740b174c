"""Chooses the data among the files of a survey, and gives every other file its role.

Each family of files is tried as the data. What it cannot explain as its labels or sidecars may be data too. The family
that leaves the least of that is chosen, and if that is still a large share, the user must choose.
"""

import functools
import os
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dlio._native.columns import Ints
from dlio.dataset.account import Role, Roles
from dlio.dataset.file_names import CONTAINER, DOCUMENT, stem_of
from dlio.dataset.recognition import TEXT_FORMATS, NameGroup, Survey
from dlio.dataset.splits import Mask
from dlio.errors import UsageError
from dlio.formats.choosing import LARGE_SHARE
from dlio.storage.catalog import Catalog
from dlio.units import format_bytes, plural
from dlio.workload.keys.dataset import FORMATS, IMAGES

_FAMILIES_TRIED = 8  # the largest ones
_NOTE_BYTES = 4096  # So little text beside other data is a note.
_DOCUMENTS_BYTES = 1 << 20
_FEW_FILES = 8
_SHORT_TEXT_BYTES = 32 << 10
_SAMPLE_DOCUMENTS = (".json", ".xml", ".html", ".htm", ".pdf")  # Each file of a series of these can be a sample.
_UNKNOWN_FILES = {".json": "is one JSON document, and not JSON Lines", ".zip": "is a zip archive, to be unpacked"}
_FIELD = re.compile(r"""[^,;|\t"'/\\]+""")
_FRACTION = re.compile(r"\s*-?\d*\.\d+\s*")


class Group(NamedTuple):
    """The files of one family whose names suggest the same role."""

    series: NameGroup  # of one of them
    files: Ints
    bytes: int


class Choice(NamedTuple):
    """Some files as the data, and what the others then are."""

    data: Group
    others: list[tuple[Ints, Role]]
    doubtful: Ints  # the files that may be data too
    doubt: float  # their share of the bytes


class Selector:
    """Chooses among the files of one place."""

    def __init__(self, catalog: Catalog, place: str, survey: Survey, sizes: Ints) -> None:
        self._catalog = catalog
        self._place = place
        self._survey = survey
        self._sizes = sizes
        self._may_be_data = survey.each_file(lambda series: not series.name.role)

    def bytes_of(self, files: Ints) -> int:
        return int(self._sizes[files].clip(0).sum())

    def group(self, files: Ints) -> Group:
        return Group(self._survey.series_at(files[0]), files, self.bytes_of(files))

    def groups(self, among: Mask) -> list[Group]:
        """Return the groups of those files that may be data."""
        survey = self._survey
        numbers = {(one.family, one.name.likely_role): number for number, one in enumerate(survey.series)}
        keys = survey.each_file(lambda one: numbers[one.family, one.name.likely_role], np.int16)
        keys[~(among & self._may_be_data)] = -1
        return [self.group(np.flatnonzero(keys == key)) for key in np.unique(keys) if key >= 0]

    def of_same_family(self, files: Ints, data: Group) -> Ints:
        same: Ints = files[self._survey.each_file(lambda series: series.family == data.series.family)[files]]
        return same

    def _lists_files(self, group: Group, is_data_stem: Callable[[Ints], Mask]) -> bool:
        """Return whether most lines of a text name a data file, as those of a table of labels do."""
        file = int(group.files[self._sizes[group.files].argmax()])
        if self._sizes[file] <= 0:
            return False
        with self._catalog.reading(self._survey.found, file) as opened:
            lines = opened.read(_NOTE_BYTES).decode(errors="replace").replace("\0", "").splitlines()
        naming = 0
        for line in lines:
            words = (word for field in _FIELD.findall(line) for word in (field.strip(), *field.split()[:2]))
            stems = [hash(stem_of(word)) for word in words if not _FRACTION.fullmatch(word)]
            naming += bool(is_data_stem(np.array(stems, np.int64)).any())
        return 2 * naming >= len(lines)

    def _are_named_as_folders(self, group: Group) -> bool:
        """Return whether each file has the name of a folder, as img2dataset's table of a shard's pictures does."""
        folders = {os.path.basename(folder.rstrip("/")) for folder in self._survey.folders}
        return all(stem_of(os.path.basename(path)) in folders for path in self._survey.found.paths.chosen(group.files))

    def _refuse_documents(self, data: Group) -> None:
        """Many short texts in several folders are more often a document each, sorted by class, than lists of lines."""
        count = len(data.files)
        folders = len(np.unique(self._survey.folder_of[data.files]))
        if folders > 1 and count >= _FEW_FILES * folders and data.bytes <= _SHORT_TEXT_BYTES * count:
            raise UsageError(
                f"{self._place} holds short texts in {folders} folders: {self.describe(data.files)}. Set "
                "dataset.format (-f) to files if each is one sample, or to text if each line is."
            )

    def _role_of_all(self, group: Group, data: Group, is_data_stem: Callable[[Ints], Mask]) -> Role | None:
        """Return the role of a group beside the data, or None if it may be data too."""
        series = group.series
        count = len(data.files)
        of_samples = data.series.is_one_sample
        if of_samples and count == 1 and series.kind != DOCUMENT:  # One picture is more likely to be the sidecar.
            return None
        if series.name.likely_role and group.bytes <= max(data.bytes, _NOTE_BYTES * count):
            return series.name.likely_role
        if series.kind == DOCUMENT:
            few = len(group.files) <= max(count, _FEW_FILES)
            small = group.bytes <= data.bytes or (few and (of_samples or group.bytes <= _DOCUMENTS_BYTES))
            return Role.SIDECAR if small else None
        if series.kind == "parquet" and of_samples and group.bytes <= data.bytes and self._are_named_as_folders(group):
            return Role.SIDECAR
        if series.is_textual and of_samples and _may_be_labels(group, data) and self._lists_files(group, is_data_stem):
            return Role.LABEL
        is_note = series.kind == "text" and group.bytes <= min(_NOTE_BYTES, data.bytes)
        return Role.SIDECAR if is_note and not data.series.is_textual else None

    def explain_others(self, data: Group, groups: list[Group]) -> Choice:
        """Return the choice of `data`, with `groups` as the other files."""
        sorted_stems = functools.cache(lambda: np.sort(self._survey.stems[data.files]))

        def is_data_stem(stems: Ints) -> Mask:
            found: Mask = sorted_stems().take(sorted_stems().searchsorted(stems), mode="clip") == stems
            return found

        others = []
        doubtful = [np.arange(0)]
        has_rival = False
        for group in groups:
            files = group.files
            if role := _role_by_stem(group, data):
                paired = is_data_stem(self._survey.stems[files])
                others.append((files[paired], role))
                files = files[~paired]
            if len(files) and (role := self._role_of_all(self.group(files), data, is_data_stem)):
                others.append((files, role))
            elif len(files):
                doubtful.append(files)
                has_rival |= group.series.kind in FORMATS and group.series.kind not in ("text", "files", *IMAGES)
        unexplained = np.concatenate(doubtful)
        unexplained_bytes = self.bytes_of(unexplained)
        total = unexplained_bytes + data.bytes
        doubt = unexplained_bytes / total if total else float(len(unexplained) > 0)
        # A few images beside a real dataset may be plots of it, so ask.
        if has_rival and data.series.is_one_sample and len(data.files) <= _FEW_FILES:
            doubt = 1
        return Choice(data, others, unexplained, doubt)

    def _choice_of(self, own: list[Group], groups: list[Group], *, drops_labels: bool) -> Choice:
        """Return the choice of the groups `own`. Small files among them that are named as labels are left out."""
        plain = [group for group in own if not group.series.name.likely_role]
        labels = []
        if plain and drops_labels:
            rest = self._joined(plain)
            labels = [group for group in own if _is_label_of_same_format(group, rest)]
        data = self._joined([group for group in own if not _is_in(group, labels)])
        choice = self.explain_others(data, [group for group in groups if not _is_in(group, own)])
        choice.others.extend((group.files, group.series.name.likely_role or Role.LABEL) for group in labels)
        return choice

    def _joined(self, groups: list[Group]) -> Group:
        if len(groups) == 1:
            return groups[0]
        largest = max(groups, key=lambda group: group.bytes)
        files = np.concatenate([group.files for group in groups])
        return Group(largest.series, files, sum(group.bytes for group in groups))

    def best(self, among: Mask, *, drops_labels: bool = True) -> Choice | None:
        """Return the choice that leaves the least doubt, or None if no file may be data."""
        groups = self.groups(among)
        largest_first = sorted(groups, key=lambda group: -group.bytes)
        families = list(dict.fromkeys(group.series.family for group in largest_first))[:_FAMILIES_TRIED]
        choices = (
            self._choice_of([one for one in groups if one.series.family == family], groups, drops_labels=drops_labels)
            for family in families
        )
        return min(choices, key=_rank, default=None)

    def _of_format(self, among: Mask, stated: str, *, drops_labels: bool) -> Choice | None:
        """Return the choice of the files that can be read as the stated format, or None if there are none."""
        tests: list[Callable[[NameGroup], bool]] = [lambda one: stated in (one.kind, one.name.kind)]
        if stated in TEXT_FORMATS:
            tests.append(lambda one: one.kind in TEXT_FORMATS and one.name.kind in (None, "text"))
            tests.append(lambda one: one.is_textual and (stated == "text" or one.name.suffix == ".json"))
        if not (among & self._survey.each_file(lambda one: one.kind in FORMATS and not one.is_textual)).any():
            tests.append(lambda one: one.kind is None)  # They may be damaged, and the format will say where.
        for number, test in enumerate(tests):
            matching = among & self._survey.each_file(test)
            if number == 0 and stated != "text":  # The content outweighs the name.
                matching &= self._survey.each_file(lambda one: one.kind == stated)
            if own := self.groups(matching):
                return self._choice_of(own, own + self.groups(among & ~matching), drops_labels=drops_labels)
        return None

    def _words_for(self, files: Ints) -> str:
        """Return the kinds of some files, as in "csv and npz"."""
        series = (self._survey.series[number] for number in np.unique(self._survey.series_of[files]))
        kinds = {one.family if one.kind in (None, "files", DOCUMENT, CONTAINER) else str(one.kind) for one in series}
        return " and ".join(sorted(kinds)[:_FEW_FILES])

    def describe(self, files: Ints) -> str:
        """Return the count and size of some files, and the largest one's path."""
        example = self._survey.found.paths[files[self._sizes[files].argmax()]]
        return f"{plural(len(files), 'file')} of {format_bytes(self.bytes_of(files))}, such as {example}"

    def _format_of(self, data: Group) -> str:
        """Return the format that reads the data, where the user has named none."""
        from dlio.formats.detection import CLASSIC_NETCDF

        kinds = {self._survey.series[number].kind for number in np.unique(self._survey.series_of[data.files])}
        kind = data.series.kind
        path = min(self._survey.found.paths.chosen(data.files[:1000]))
        if kind == CLASSIC_NETCDF:
            raise UsageError(
                f"{path} is classic NetCDF, and dlio reads only NetCDF-4. Convert it with `nccopy -k nc4`, "
                "or set dataset.format=files to read each file as one sample."
            )
        is_series = len(data.files) > 1 and (kind is None or data.series.name.suffix in _SAMPLE_DOCUMENTS)
        if kind in (None, DOCUMENT, CONTAINER) and not is_series:
            what = _UNKNOWN_FILES.get(os.path.splitext(path)[1], "is an example")
            raise UsageError(
                f"no file in {self._place} is of a format that dlio knows: {path} {what}. "
                "Set dataset.format (-f) to files to read each file as one sample. "
                f"If they are damaged, set it to their format to see where: {', '.join(FORMATS)}."
            )
        return "files" if kind is None or kind == DOCUMENT or len(kinds) > 1 else kind

    def choose(self, among: Mask, stated: str | None, *, drops_labels: bool) -> tuple[str, Choice]:
        """Return the format and the data among some files. Refuse to guess between large shares."""
        if stated in (None, "files"):
            choice = self.best(among, drops_labels=drops_labels)
        else:
            choice = self._of_format(among, stated, drops_labels=drops_labels)
        if choice is None:
            files = np.flatnonzero(among & self._may_be_data & self._survey.each_file(lambda one: one.kind != DOCUMENT))
            if len(files):
                seen = self._words_for(files)
                raise UsageError(
                    f"{self._place} holds {seen} files, and no {stated} files. Correct dataset.format (-f)."
                )
            raise UsageError(
                f"there are no data files in {self._place}. Make them with workflow.generate_data=true (-gd 1)."
            )
        if stated == "files":
            return stated, _with_data(self, choice, np.ones(len(choice.doubtful), bool))
        if stated:
            return stated, choice
        if choice.data.series.kind == "text":  # Some files of a corpus may look like tables.
            named_as_text = self._survey.each_file(lambda one: one.name.kind == "text" and one.is_textual)
            choice = _with_data(self, choice, named_as_text[choice.doubtful])
            self._refuse_documents(choice.data)
        if choice.doubt > LARGE_SHARE:
            seen = self._words_for(np.concatenate([choice.data.files, choice.doubtful]))
            raise UsageError(
                f"{self._place} holds {seen} files, and reading one kind would pass over "
                f"{self.describe(choice.doubtful)}. Set dataset.format (-f) to the one to read, "
                "or name its files with a pattern in dataset.data_folder."
            )
        return "text" if choice.data.series.kind == "text" else self._format_of(choice.data), choice


def _with_data(selector: Selector, choice: Choice, taken: Mask) -> Choice:
    """Return the choice in which some of the doubtful files are data."""
    if not taken.any():
        return choice
    files = np.concatenate([choice.data.files, choice.doubtful[taken]])
    data = Group(choice.data.series, files, selector.bytes_of(files))
    left = choice.doubtful[~taken]
    return Choice(data, choice.others, left, selector.bytes_of(left) / max(1, selector.bytes_of(left) + data.bytes))


def _is_in(group: Group, groups: list[Group]) -> bool:
    return any(group is other for other in groups)


def _rank(choice: Choice) -> tuple[bool, bool, float]:
    """Order choices. Among those that leave little doubt, files that are named as labels, and documents, come last."""
    series = choice.data.series
    settled = choice.doubt <= LARGE_SHARE
    return not settled, settled and (bool(series.name.likely_role) or series.kind == DOCUMENT), choice.doubt


def _may_be_labels(group: Group, data: Group) -> bool:
    """Text that outweighs the samples is no label of theirs, but more likely a table that they are plots of."""
    return group.bytes <= max(data.bytes, _NOTE_BYTES * len(data.files))


def _role_by_stem(group: Group, data: Group) -> Role | None:
    """Return the role of those files of a group that share their stem with a data file."""
    kind = group.series.kind
    if data.series.is_one_sample:
        return Role.LABEL if group.series.is_textual and (kind == DOCUMENT or _may_be_labels(group, data)) else None
    if kind == DOCUMENT or (kind == "parquet" and data.series.kind == "webdataset" and group.bytes <= data.bytes):
        return Role.SIDECAR
    return Role.LABEL if kind == "text" and 2 * group.bytes <= data.bytes else None


def _is_label_of_same_format(group: Group, rest: Group) -> bool:
    """Return whether files such as y.npy are small enough to be the labels that their names suggest."""
    likely_role = group.series.name.likely_role
    if likely_role and not rest.bytes:  # The data has been emptied, and its labels must not take its place.
        return True
    if not likely_role or 2 * group.bytes * len(rest.files) > rest.bytes * len(group.files):
        return False
    return likely_role == Role.LABEL or group.bytes <= max(_NOTE_BYTES, LARGE_SHARE * rest.bytes)


def apply_choice(choice: Choice, roles: Roles) -> None:
    """Set the roles of the files of a choice."""
    roles[choice.doubtful] = Role.UNKNOWN
    for files, role in choice.others:
        roles[files] = role
    roles[choice.data.files] = Role.DATA
