"""Finds the files of a dataset that has no manifest, and accounts for all others under its path."""

import functools
import os
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dlio._native.columns import Ints
from dlio._native.paths import ListedPaths
from dlio.cluster import Cluster
from dlio.dataset.account import Account, Role, Roles
from dlio.dataset.classes import class_names
from dlio.dataset.copies import compressed_copies
from dlio.dataset.delta import removed_files
from dlio.dataset.file_names import HUB_SNAPSHOT, stem_of
from dlio.dataset.manifest import MANIFEST, MARKER
from dlio.dataset.masks import masks_in
from dlio.dataset.recognition import Survey, companions_of, survey_files
from dlio.dataset.selection import Choice, Selector, apply_choice
from dlio.dataset.shard_lists import unlisted_shards
from dlio.dataset.shards import check_counting, check_numbering, reading_order
from dlio.dataset.sharing import shared_files
from dlio.dataset.splits import HELD_OUT, Mask, Splits
from dlio.errors import UsageError
from dlio.formats import format_named
from dlio.formats.choosing import LARGE_SHARE
from dlio.formats.split_names import ALL, EVALUATED, TRAIN, VALIDATION, canonical, is_split_name
from dlio.storage.backend import Backend
from dlio.storage.catalog import LINKED, Catalog, FileStats, FoundFiles, folders_of, hash_rows, refuse_missing
from dlio.storage.glob_pattern import fixed_folder, is_pattern
from dlio.units import plural
from dlio.workload.keys.dataset import FORMATS, WHOLE_FILES

_MOST_CLASS_FOLDERS = 50_000  # With more, the classes are numbered only when they are asked for, from the files read.


class Wanted(NamedTuple):
    """What the user asked to read."""

    format: str | None = None
    split: str | None = None
    evaluates: bool = False


class Listing(NamedTuple):
    """The data files of a dataset that has no manifest."""

    format: str
    paths: ListedPaths
    stats: FileStats
    warnings: list[str]
    account: Account
    class_names: list[str]
    split_refusal: str = ""  # No name marks the wanted split. This holds unless the files mark it within themselves.


class _Place(NamedTuple):
    """The files that a data folder names."""

    name: str
    found: FoundFiles
    root: str | None  # the folder that all lie below, as their paths begin. None: one file was named.
    is_folder: bool = False


def _find(catalog: Catalog, place: str) -> _Place:
    if (found := catalog.below(place)) is not None:
        return _Place(place, found, os.path.join(place, ""), is_folder=True)
    if found := catalog.single(place):
        return _Place(place, found, None)
    if is_pattern(place):
        if found := catalog.matching(place):
            return _Place(place, found, fixed_folder(place))
    elif catalog.exists(f"{place}.idx") and (found := catalog.single(f"{place}.bin")):  # Megatron names a pair so.
        return _Place(place, found, None)
    what = "matches nothing" if is_pattern(place) else "does not exist"
    raise UsageError(
        f"the data folder {place} {what}. "
        "Correct dataset.data_folder (-df), or make the dataset with workflow.generate_data=true (-gd 1)."
    )


def _refuse_unfinished(backend: Backend, catalog: Catalog, paths: ListedPaths, split: str) -> None:
    @functools.lru_cache(256)  # A listing keeps the files of one dataset together.
    def look_in(folder: str) -> None:
        if catalog.exists(os.path.join(folder, MARKER[split])) and not catalog.exists(
            os.path.join(folder, MANIFEST[split])
        ):
            raise UsageError(
                f"the dataset in {folder} is incomplete: its generation is under way or did not finish. "
                "Generate it again."
            )

    look_in(backend.place)
    for folder in (place for place in map(backend.absolute, folders_of(paths)) if split in place):
        home, in_split, _ = f"{backend.normalised(folder).rstrip('/')}/".rpartition(f"/{split}/")
        if in_split and backend.holds(home):
            look_in(home or "/")


class _NoSuchSplitError(UsageError):
    """No folder or file name marks the split that is wanted."""


def _files_of_split(place: _Place, splits: Splits, sizes: Ints, wanted: Wanted, warnings: list[str]) -> Mask | None:
    """Return the files of the split to read, or None to read whatever there is."""
    present = splits.present()
    seen = f"the splits {', '.join(present)}" if len(present) > 1 else f"the split {''.join(present)}"
    split = VALIDATION if wanted.evaluates else canonical(wanted.split) if wanted.split else None
    if split == VALIDATION:
        split = next((name for name in EVALUATED if name in present), split)
    if split == ALL:
        return None
    if split:
        files = splits.files_of(split)
        trained = files & splits.files_of(TRAIN)  # A folder such as a language's may have splits of its own.
        if files.any():
            return trained if trained.any() and (files & splits.marked & ~trained).any() else files
        if wanted.evaluates:
            raise _NoSuchSplitError(
                f"workflow.evaluation reads {os.path.join(place.name, 'valid')}, which is not a folder, and no other "
                "folder or file name there marks a validation split. "
                "Generate it with dataset.num_files_eval, or set workflow.evaluation=false."
            )
        raise _NoSuchSplitError(
            f"dataset.split is {wanted.split}, but the folders and file names in {place.name} mark "
            f"{f'only {seen}' if present else 'no split'}. Correct it, or leave it unset."
        )
    if not place.is_folder and len(present) > 1:
        warnings.append(f"{place.name} matches {seen}, and all are read. dataset.split picks one.")
    if not place.is_folder or not present:
        return None
    if TRAIN in present:
        return splits.files_of(TRAIN)
    marked_bytes, unmarked_bytes = splits.bytes_in_and_outside(sizes)
    if len(present) == 1 and not unmarked_bytes:
        return None
    if set(present) <= HELD_OUT and unmarked_bytes * len(present) >= marked_bytes:
        warnings.append(f"{place.name} marks {seen}, so only the rest is read. dataset.split=all reads all.")
        return ~splits.marked
    raise UsageError(
        f"{place.name} marks {seen}, and no train. Set dataset.split to a split, to the name of a folder, or to all."
    )


def _forget_splits_of_labels(selector: Selector, splits: Splits) -> None:
    """Where train.csv and test.csv only list the files of images/, it is not those that are split."""
    marked = splits.marked
    if marked.any() and (choice := selector.best(~marked)) and not choice.data.series.is_textual:
        groups = selector.groups(marked)
        if all(group.series.is_textual for group in groups) and not len(
            selector.explain_others(choice.data, groups).doubtful
        ):
            splits.clear()


def _forget_splits_of_others(
    selector: Selector, splits: Splits, families: NDArray[np.int16], stated: str | None
) -> None:
    """A mark on a little of another kind of file, such as a cache, does not split the data."""
    marked = splits.marked & (families >= 0)
    if not marked.any() or not (choice := selector.best(~splits.marked)):
        return
    data = choice.data
    is_little = selector.bytes_of(np.flatnonzero(marked)) <= LARGE_SHARE * data.bytes
    is_readable = data.series.kind in FORMATS and stated in (None, data.series.kind)
    if is_little and is_readable and families[data.files[0]] not in families[marked]:
        splits.clear()


def _warn_of_split_lists(place: _Place, survey: Survey, roles: Roles, warnings: list[str]) -> None:
    """Say so where lists such as ImageSets/Main/train.txt may divide files that are all read."""
    is_text = survey.each_file(lambda series: series.is_textual)
    lists = survey.found.paths.chosen(survey.examples[(is_text & (roles != Role.DATA))[survey.examples]])
    if named := [path for path in lists if is_split_name(stem_of(os.path.basename(path)))]:
        example = min(named, key=lambda path: (canonical(stem_of(os.path.basename(path))) != TRAIN, path))
        warnings.append(
            f"All samples in {place.name} are read, of every split: lists such as {example} are not followed. "
            "dataset.split=all says that this is meant."
        )


def _refuse_unmarked(place: _Place, selector: Selector, choice: Choice, unmarked: Choice, wanted: Wanted) -> None:
    """Raise if a large share of what may be data is in no split, unless the user has chosen without it."""
    files = unmarked.doubtful
    if wanted.split or wanted.evaluates or not len(files):
        return
    if wanted.format:
        files = selector.of_same_family(files, choice.data)
    size = selector.bytes_of(files)
    if size > LARGE_SHARE * (size + choice.data.bytes):
        raise UsageError(
            f"{place.name} has a train split, and in no split {selector.describe(files)}. "
            "Set dataset.split to train to pass over those, or to all."
        )


def _class_names(survey: Survey, splits: Splits, data: Ints) -> list[str]:
    """Return the classes of the training split, or else of the data."""
    families = survey.families()
    trained = splits.files_of(TRAIN) & (families == families[data[0]])
    folders = np.unique(survey.folder_of[trained if trained.any() else data])
    return class_names(survey.folders.chosen(folders.astype(np.int64))) if len(folders) <= _MOST_CLASS_FOLDERS else []


def _set_masks_aside(survey: Survey, sizes: Ints, root: str, stated: str | None) -> None:
    """Make labels of the masks, unless only they have the format that the user asks for."""
    masks = masks_in(survey, sizes, root)
    if len(masks) and stated not in (None, "files"):
        of_format = survey.each_file(lambda series: series.kind == stated)
        if of_format.sum() == of_format[masks].sum():
            return
    survey.set_role(masks, Role.LABEL)


def _assign_roles(
    catalog: Catalog, place: _Place, survey: Survey, sizes: Ints, wanted: Wanted, warnings: list[str]
) -> tuple[str, Roles, list[str], str]:
    """Return the format to read, each file's role, the names of any folders of classes, and `Listing.split_refusal`."""
    survey.set_role(compressed_copies(catalog, survey, sizes), Role.LEFTOVER)
    if place.is_folder:
        _set_masks_aside(survey, sizes, os.path.join(place.name, ""), wanted.format)
    selector = Selector(catalog, place.name, survey, sizes)
    splits = Splits(survey)
    if wanted.format in (None, *WHOLE_FILES):
        _forget_splits_of_labels(selector, splits)
    _forget_splits_of_others(selector, splits, survey.families(), wanted.format)
    split_refusal = ""
    try:
        of_split = _files_of_split(place, splits, sizes, wanted, warnings)
    except _NoSuchSplitError as error:
        if splits.present() or not any(series.kind == "webdataset" for series in survey.series):
            raise
        of_split = None
        split_refusal = str(error)
    among = np.ones(len(sizes), bool) if of_split is None else of_split
    name, choice = selector.choose(among, wanted.format, drops_labels=place.is_folder)
    roles = survey.each_file(lambda series: series.name.role or Role.OTHER_SPLIT, np.int8)
    roles[splits.marked & ~among] = Role.OTHER_SPLIT
    apply_choice(choice, roles)
    unmarked = selector.explain_others(choice.data, selector.groups(~among & ~splits.marked))
    _refuse_unmarked(place, selector, choice, unmarked, wanted)
    apply_choice(unmarked, roles)
    if place.is_folder and of_split is None and not wanted.split and choice.data.series.is_one_sample:
        _warn_of_split_lists(place, survey, roles, warnings)
    return name, roles, _class_names(survey, splits, choice.data.files), split_refusal


def _once_each(catalog: Catalog, found: FoundFiles, files: Ints) -> Ints:
    """Leave out each link to a file that is there under its own name, or by an earlier link."""
    linked = found.flags[files] & LINKED != 0
    if not linked.any():
        return files
    identities = catalog.identities(found, files)
    order = np.lexsort((linked, identities))
    repeated = np.zeros(len(files), bool)
    repeated[order[1:]] = np.diff(identities[order]) == 0
    kept: Ints = files[~(repeated & linked)]
    return kept


def _with_companions(found: FoundFiles, files: Ints, name: str, every: FileStats, roles: Roles) -> Ints:
    """Count the companions of `files` as data, and return stamps that change with those too."""
    stamps = every.stamps[files]
    kinds = len(companions_of(found.paths[files[0]], name))
    if not kinds:
        return stamps
    hashes = np.fromiter(map(hash, found.paths), np.int64)
    order = np.argsort(hashes)
    for kind in range(kinds):
        wanted = np.fromiter((hash(companions_of(path, name)[kind]) for path in found.paths.chosen(files)), np.int64)
        places = order.take(np.searchsorted(hashes, wanted, sorter=order), mode="clip")
        listed = hashes[places] == wanted
        roles[places[listed]] = Role.DATA
        beside = np.where(listed, every.stamps[places], 0)
        stamps = np.where((stamps != 0) & (beside != 0), hash_rows(stamps, beside), 0)
    return stamps


def _set_unlisted_aside(backend: Backend, name: str, found: FoundFiles, roles: Roles, warnings: list[str]) -> None:
    """Make leftovers of the shards that their format's list of them lacks."""
    files = np.flatnonzero(roles == Role.DATA)
    shard_list = format_named(name).shard_list
    assert shard_list
    stale = files[unlisted_shards(backend, shard_list, found.paths.chosen(files))]
    if len(stale):
        roles[stale] = Role.LEFTOVER
        shards = plural(len(stale), "shard")
        warnings.append(f"Passed over {shards} that {shard_list.name} does not list, such as {found.paths[stale[0]]}.")


def list_files(backend: Backend, catalog: Catalog, wanted: Wanted) -> Listing:
    """Return the data files of the backend's folder, file or pattern, in the natural order of their names."""
    place = _find(catalog, backend.place)
    found = place.found
    split = VALIDATION if wanted.evaluates else canonical(wanted.split or TRAIN)
    for folder in {TRAIN: ["train"], VALIDATION: ["valid"], ALL: ["train", "valid"]}.get(split, []):
        _refuse_unfinished(backend, catalog, found.paths, folder)
    every = catalog.stats(found, np.arange(len(found.paths)))
    survey = survey_files(catalog, found, every.sizes, place.root, wanted.format)
    warnings: list[str] = []
    name, roles, classes, split_refusal = _assign_roles(catalog, place, survey, every.sizes, wanted, warnings)
    del survey
    if name == "parquet":
        roles[removed_files(catalog, found, np.flatnonzero(roles == Role.DATA))] = Role.LEFTOVER
        if not (roles == Role.DATA).any():
            raise UsageError(f"the log of the Delta table in {place.name} holds none of its files.")
    if place.is_folder and name == "mds":
        _set_unlisted_aside(backend, name, found, roles, warnings)
    files = np.flatnonzero(roles == Role.DATA)
    refuse_missing(found.paths, files, every.sizes[files])
    listed = files[reading_order(found.paths.chosen(files))]
    if place.is_folder and name != "zarr":
        check_numbering(found.paths.chosen(listed), only_if_one_series=name in WHOLE_FILES)
        check_counting(found.paths, listed, name)
    # Equal chunks of a store, and equal files of a snapshot, may be links to one copy.
    keeps_links = name == "zarr" or HUB_SNAPSHOT.search(place.root or "")
    files = listed if keeps_links else _once_each(catalog, found, listed)
    stats = FileStats(every.sizes[files], every.fingerprints[files], _with_companions(found, files, name, every, roles))
    if len(unknown := found.paths.chosen(roles == Role.UNKNOWN)):
        warnings.append(f"Passed over {plural(len(unknown), 'file')} of another kind, such as {min(unknown)}.")
    if len(files) < len(listed):
        roles[np.setdiff1d(listed, files)] = Role.LEFTOVER
        links = plural(len(listed) - len(files), "link")
        warnings.append(f"Passed over {links} to files that are read by another path.")
    paths = found.paths.chosen(files)
    if 2 * len(files) <= len(found.paths):  # the other files' names are not worth keeping
        paths = ListedPaths(paths)
    return Listing(name, paths, stats, warnings, Account.of(roles, every.sizes), classes, split_refusal)


def shared_listing(backend: Backend, catalog: Catalog, wanted: Wanted, cluster: Cluster) -> Listing:
    """List on rank 0, and return that with one copy on each host. Only rank 0 has the stamps."""
    own = None if cluster.rank else list_files(backend, catalog, wanted)
    paths, stats = shared_files(cluster, own and (own.paths, own.stats))
    rest = cluster.first(lambda: own and (own.format, own.warnings, own.account, own.class_names, own.split_refusal))
    assert rest
    name, warnings, account, classes, split_refusal = rest
    return Listing(name, paths, stats, warnings, account, classes, split_refusal)
