"""What `dlio inspect` says about an HDF5 file."""

import math
from typing import Any

from dlio.formats.base import FileLayout
from dlio.formats.format import Description
from dlio.formats.hdf5.choice import choose, keys_of
from dlio.formats.hdf5.opening import opened
from dlio.formats.hdf5.runs import Geometry
from dlio.formats.hdf5.virtual import mappings_of
from dlio.storage.metered_file import MeteredFile
from dlio.units import plural
from dlio.workload.keys.dataset import DatasetKeys

_NOT_COMPRESSING = {2, 3}  # HDF5's numbers for the filters shuffle and fletcher32


def _imitating_runs(layout: FileLayout) -> tuple[tuple[int, ...], dict[str, Any]]:
    """Return the chunk of one dataset that is read as these runs are, and more keys to generate it."""
    storage = layout.detail
    geometries = list(map(Geometry.of, storage.geometries))
    if layout.shape != (-1,):
        return () if storage.contiguous else geometries[0].chunk, {}
    # Generated sizes vary by file, and a few files would miss the mean.
    keys: dict[str, Any] = {"record_length_bytes_stdev": 0}
    if storage.contiguous or storage.chunks is None:
        return (), keys
    tiles = round(len(storage.chunks) / layout.count) or 1
    return (math.ceil(layout.record_bytes / layout.dtype.itemsize / tiles),), keys


def describe(source: MeteredFile, layout: FileLayout, keys: DatasetKeys) -> Description:
    storage = layout.detail
    with opened(source) as files:
        choice = choose(files, source.path, keys.first_key, len(storage.parts) or 1)
        address = choice.arrays[0].address
        words = [f"a dataset of {list(choice.arrays[0].shape)}"]
        if choice.is_series:
            words = [f"{plural(len(choice.arrays), 'dataset')}, the first of {list(choice.arrays[0].shape)}"]
        if files[address].is_virtual:
            mappings = mappings_of(files, address)
            words.append(f"virtual, from {plural(len({mapping.source for mapping in mappings}), 'source')}")
            address = mappings[0].source
        elif address.path != source.path:
            words.append("in another file")
        dataset = files[address]
        words.append(f"in chunks of {list(dataset.chunks)}" if dataset.chunks else "contiguous")
        words += [name for name in ("shuffle", "fletcher32") if getattr(dataset, name)]
        properties = dataset.id.get_create_plist()
        filters = {properties.get_filter(number)[0] for number in range(properties.get_nfilters())}
        compression = dataset.compression or ("other" if filters - _NOT_COMPRESSING else "none")
        chunk = dataset.chunks or ()
    generating: dict[str, Any] = {}
    if storage.parts:
        words.append(f"and {len(storage.parts) - 1} more like it")
        generating = {"num_dset_per_record": len(storage.parts)}
    elif storage.runs is not None:
        chunk, generating = _imitating_runs(layout)
    if filters and compression == "none":  # Such chunks are read whole, as compressed ones are.
        generating |= {"compression": "gzip", "compression_level": 0}
    return Description(", ".join(words), compression, choice.key, keys_of(choice), chunk, generating)
