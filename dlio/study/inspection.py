"""A dataset in figures, and the workload that imitates it."""

import os
from array import array
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dlio._native.reads import Meter
from dlio.cluster import Cluster
from dlio.dataset.writing import writer_for
from dlio.errors import AmbiguousArrayError, UsageError
from dlio.formats import NAME_PATTERNS, format_named
from dlio.formats.base import Description, Index, examples
from dlio.formats.recipe import Recipe
from dlio.meters.progress import Progress
from dlio.phases.discovery import Discovered, discover
from dlio.phases.places import data_backend
from dlio.workload import Workload, load_workload
from dlio.workload.keys import completed
from dlio.workload.keys.dataset import IMAGES

Document = dict[str, Any]


def _distribution(values: NDArray[Any], weights: NDArray[Any]) -> Document:
    order = np.argsort(values)
    mean = np.average(values, weights=weights)
    ranks = np.searchsorted(np.cumsum(weights[order]), np.array([0.5, 0.99]) * weights.sum())
    median, tail = values[order][ranks].tolist()
    stdev = float(np.sqrt(np.average((values - mean) ** 2, weights=weights)))
    return {
        "min": int(values.min()),
        "p50": median,
        "p99": tail,
        "max": int(values.max()),
        "mean": float(mean),
        "stdev": stdev,
    }


def _sample_sizes(index: Index) -> Document:
    sizes = array("q")
    weights = array("d")
    for layout in index.layouts:
        if layout.count:
            own = index.sample_sizes(layout)
            sizes.frombytes(own.tobytes())
            weights.frombytes(np.full(len(own), layout.count / len(own)).tobytes())
    return _distribution(np.frombuffer(sizes, np.int64), np.frombuffer(weights))


def _found(workload: Workload, alone: Cluster, progress: Progress) -> Discovered:
    """Where the files hold several arrays, take the first that can be read."""
    try:
        return discover(workload, alone, progress)
    except AmbiguousArrayError as error:
        for key in () if workload.dataset.key else error.choices:
            try:
                dataset = discover(completed(workload, {"dataset.key": key}), alone, progress)
            except UsageError:
                continue
            dataset.warnings.append(
                f"The files hold several arrays. These figures are for dataset.key={key}; a run needs that key."
            )
            return dataset
        raise


def _describe(dataset: Discovered, name: str) -> Description:
    index = dataset.index
    assert dataset.scanned
    file = next(file for file, layout in enumerate(dataset.scanned) if layout.count)
    with closing(
        data_backend(dataset.workload).file_opener(index.paths, dataset.workload.reader.transfer_size)
    ) as opener:
        source = opener.open(file, int(index.file_bytes[file]), Meter())
        return format_named(name).describe(source, dataset.scanned[file], dataset.workload.dataset)


def _imitation(found: Document, description: Description, dataset: Discovered) -> Document | None:
    """Return the `dataset` keys that generate the like of it, with no name or byte of its own."""
    name = found["format"]
    sizes = found["sample_bytes"]
    index = dataset.index
    if name not in NAME_PATTERNS:
        return None
    files = int((index.counts > 0).sum())
    keys: Document = {"format": name, "num_files_train": files, "num_samples_per_file": round(index.samples / files)}
    folders = {os.path.dirname(index.paths[file]) for file in range(min(len(index.paths), 10**5))}
    if len(folders) > 1:
        keys["num_subfolders_train"] = len(folders)
    dtype = np.dtype(next(x.dtype for x in index.layouts if x.count))
    typed = name not in ("csv", "tfrecord", *IMAGES) and dtype.kind in "iufc" and found["dtype"] is not None
    shaped = typed and found["shape"] and -1 not in found["shape"]
    if typed:
        keys["record_element_type"] = dtype.name
    if shaped:
        keys["record_dims"] = found["shape"]
    else:
        element = dtype.itemsize if typed else 1
        keys["record_length_bytes"] = max(1, round(sizes["mean"] / element)) * element
        keys |= {"record_length_bytes_stdev": round(sizes["stdev"])} if round(sizes["stdev"]) else {}
    if description.chunk and shaped:
        keys["chunk_dims"] = list(description.chunk)
    elif description.chunk:
        keys |= {"enable_chunking": True, "chunk_size": int(np.prod(description.chunk)) * dtype.itemsize}
    if description.compression != "none":
        known = format_named(name).compressions
        keys["compression"] = description.compression if description.compression in known else known[0]
        ratio = min(sizes["mean"] / index.own_bytes(), sizes["mean"] // 32, 20) if index.own_bytes() else 1
        keys |= {"compress_ratio": round(ratio, 2)} if ratio > 1.05 and name != "csv" else {}
    keys |= description.generating
    try:
        writer_for(Recipe.of(load_workload(None, {"dataset": keys}).dataset, 0))
    except UsageError:
        return None
    return keys


def inspect(workload: Workload, alone: Cluster, progress: Progress) -> Document:
    dataset = _found(workload, alone, progress)
    index = dataset.index
    name = dataset.workload.dataset.format
    assert name
    description = _describe(dataset, name)
    each = np.ones(len(index.paths))
    shapes = set(examples(index.layouts, lambda layout: layout.shape))
    dtypes = set(examples(index.layouts, lambda layout: layout.dtype))
    found = {
        "schema": 1,
        "path": workload.dataset.data_folder,
        "format": name,
        "files": len(index.paths),
        "files_passed_over": dataset.passed_over,
        "samples": index.samples,
        "bytes": int(index.file_bytes.sum()),
        "file_bytes": _distribution(index.file_bytes, each),
        "samples_per_file": _distribution(index.counts, each),
        "sample_bytes": _sample_sizes(index),
        "dtype": str(dtypes.pop()) if len(dtypes) == 1 else None,
        "shape": list(shapes.pop()) if len(shapes) == 1 else None,
        "key": description.key,
        "keys": list(description.keys),
        "layout": description.layout,
        "compression": description.compression,
        "index": {"seconds": dataset.index_seconds, "bytes_read": dataset.index_bytes_read},
    }
    return found | {"imitation": _imitation(found, description, dataset), "warnings": dataset.warnings}
