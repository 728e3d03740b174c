"""Chooses among the splits that folders inside a tar file mark, as in `imagenette/train/` and `imagenette/val/`."""

from collections.abc import Sequence

from dlio.errors import UsageError
from dlio.formats.split_names import ALL, EVALUATED, TRAIN, VALIDATION, canonical, is_split_name
from dlio.formats.tar_samples import Group
from dlio.workload.keys.dataset import DatasetKeys


def _splits_of(samples: Sequence[Group]) -> list[str] | None:
    """Return each sample's split, if the folders first differ where they are all named as splits."""
    folders = [sample.name.removeprefix("./").split("/")[:-1] for sample in samples]
    for names in zip(*folders, strict=False):
        if len(distinct := set(names)) > 1:
            return list(map(canonical, names)) if all(map(is_split_name, distinct)) else None
    return None


def of_wanted_split(path: str, samples: Sequence[Group], keys: DatasetKeys) -> tuple[str, list[Group]] | None:
    """Return the split to read and its samples, or None if all are to be read."""
    wanted = VALIDATION if keys.role == "valid" else canonical(keys.split or TRAIN)
    splits = None if wanted == ALL else _splits_of(samples)
    if not splits:
        return None
    present = sorted(set(splits))
    if wanted == VALIDATION:
        wanted = next((name for name in EVALUATED if name in present), wanted)
    if wanted not in present:
        raise UsageError(f"{path} holds the splits {', '.join(present)}. Set dataset.split to one of them, or to all.")
    return wanted, [sample for sample, split in zip(samples, splits, strict=True) if split == wanted]
