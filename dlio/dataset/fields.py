"""Indexes each key of a sample, where `dataset.key` is a list."""

from collections.abc import Callable

from dlio.errors import DlioError, UsageError
from dlio.formats import format_named
from dlio.formats.base import Field, Index, Layouts
from dlio.formats.pairing import check_paired
from dlio.units import plural
from dlio.workload.keys import completed
from dlio.workload.keys.dataset import DatasetKeys, traits_of
from dlio.workload.loader_settings import LoaderSettings

LABEL = "label"  # In a folder of classes, this key is the number of a file's class.


def _stored_keys(keys: DatasetKeys, name: str) -> tuple[str, ...]:
    """Return the keys that are read from the files."""
    if traits_of(name).has_keys or not isinstance(keys.key, tuple):
        return keys.all_keys
    if keys.key[0] == LABEL or keys.key[1:] not in ((), (LABEL,)):
        raise UsageError(
            f"{name} files have no keys. In a folder of classes, dataset.key may be a name for the sample and "
            f"then {LABEL}, as in [image, {LABEL}]."
        )
    return keys.key[:1]


def _reads_whole_files(index: Index) -> bool:
    return index.count_each == 1 and not index.stream_compressed and not index.by_library


def _check_series(first: Index, other: Index) -> None:
    """A key that is one array in a place goes with a series there by position."""
    of_other = dict(other.series())
    for place, members in first.series() if of_other else ():
        if place in of_other:
            check_paired(place, members, of_other[place])


def _check_counts(first_key: str, first: Index, key: str, other: Index) -> None:
    unequal = first.counts != other.counts
    if unequal.any():
        file = int(unequal.argmax())
        raise UsageError(
            f"the keys of a sample must be equally many, but {first.paths[file]} holds "
            f"{plural(int(first.counts[file]), 'sample')} of {first_key} and {int(other.counts[file]):,} of {key}. "
            "Correct dataset.key."
        )


def _check_places(first_key: str, first: Index, key: str, other: Index) -> None:
    """A further key is taken from the first key's pieces, so refuse one that lies elsewhere, as tar members can."""
    elsewhere = first.column("start") != other.column("start")
    if elsewhere.any():
        file = int(elsewhere.argmax())
        raise UsageError(
            f"{first_key} and {key} of dataset.key do not lie beside each other in {first.paths[file]}. "
            "Name only one, or pack them again with `tar --sort=name`, each sample's in one folder."
        )


def with_fields(
    settings: LoaderSettings, name: str, indexed: Callable[[LoaderSettings], tuple[Index, Layouts]]
) -> tuple[Index, Layouts]:
    """Return the index of the first key, which holds those of the others, and its layouts. `name` is the format."""
    keys = _stored_keys(settings.dataset, name)
    form = format_named(name)
    first, layouts = indexed(completed(settings, {"dataset.key": keys[0]}) if keys else settings)
    for key in keys[1:]:
        values = {"dataset.key": key, "dataset.decode_images": False}
        if form.keys_share_pieces:  # The first key's index has checked these very bytes.
            values["reader.verify"] = "none"
        other, _ = indexed(completed(settings, values))
        if damage := set(first.skipped_files()) ^ set(other.skipped_files()):
            raise DlioError(f"{min(damage)} A file cannot be skipped for only some of its keys. Restore or remove it.")
        _check_series(first, other)
        _check_counts(keys[0], first, key, other)
        if form.keys_share_pieces:
            _check_places(keys[0], first, key, other)
        shares = form.keys_share_pieces or (_reads_whole_files(first) and _reads_whole_files(other))
        first.fields += (Field(key, other, shares),)
    return first, layouts
