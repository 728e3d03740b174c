"""A dataset's epochs, from a framework's loader."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np

from dlio.cluster import Cluster
from dlio.dataset.discovery import Dataset
from dlio.dataset.order import Sampler
from dlio.pipeline.frameworks.checks import check_keys, check_packages, refusal
from dlio.pipeline.frameworks.epoch import Batches, FrameworkEpoch
from dlio.pipeline.frameworks.library_readers import LibraryReader
from dlio.pipeline.pipeline import Pipeline, prepare_cache
from dlio.pipeline.shard_spec import ShardSpec
from dlio.pipeline.sizing import for_all_accelerators
from dlio.workload.keys import completed

_FIRST_SAMPLE = {
    "reader.batch_size": 1,
    "reader.file_shuffle": "off",
    "reader.sample_shuffle": "off",
    "reader.interleave_files": 1,
    "reader.preprocess_time": 0,
    "reader.transformed_record_dims": (),
    "dataset.record_length_bytes_resize": 0,
    "train.accelerators_per_rank": 1,
    "train.total_training_steps": 1,
}


def _check_layouts(dataset: Dataset, library: LibraryReader) -> None:
    """Refuse files that the library would misread. Its defaults suit one CSV dialect, and only values can tell."""
    index = dataset.index
    for file, layout in enumerate(index.layouts):
        if layout.scattered:
            raise refusal(f"{index.paths[file]} is in Fortran order, or has its samples on another axis than the first")
    probe = replace(dataset, settings=completed(dataset.settings, _FIRST_SAMPLE))
    with (
        closing(Pipeline(probe, Cluster(), single=True, shard_spec=ShardSpec(0, 1, 1, None))) as pipeline,
        closing(pipeline.epoch(0)) as epoch,
    ):
        epoch.start()
        batch = epoch.take()
    assert batch is not None
    ours = batch[0]
    file = int(np.argmax(index.counts > 0))
    with ExitStack() as stack:
        theirs = library.rows(file, library.open(file, stack), 0, 1)[0]
    if library.name == "pandas":  # whose parser may be off in the last digits
        same = ours.dtype == np.float64 and np.allclose(ours, theirs.view(np.float64), 1e-9, 0, equal_nan=True)
    else:
        same = ours.dtype.names is not None or ours.tobytes() == theirs.tobytes()  # a record's padding is arbitrary
    if not same:
        raise refusal(f"{library.name}, with its defaults, reads other values from {index.paths[file]} than it holds")


class FrameworkPipeline:
    """Every rank makes one, and asks it for the same epochs."""

    def __init__(self, dataset: Dataset, cluster: Cluster) -> None:
        self._dataset = dataset
        check_keys(dataset.backend, dataset.settings)
        check_packages(dataset.settings)
        self._index = dataset.index
        self._settings = for_all_accelerators(dataset.settings)
        self._cluster = cluster
        library = None if self._settings.dataset.format == "tfrecord" else LibraryReader(dataset)
        if library:
            cluster.first(lambda: _check_layouts(dataset, library))
        self._load: Callable[[Sampler], Batches]
        if self._settings.reader.access == "stream":
            from dlio.pipeline.frameworks.tf_data import TfData

            self._load = TfData(self._index, self._settings, library).load
        else:
            from dlio.pipeline.frameworks.data_loader import MapStyleDataset

            assert library
            self._load = MapStyleDataset(self._index, self._settings, library).load
        self._shard_spec = ShardSpec.of(self._settings, cluster)
        self.random_seed = self._shard_spec.random_seed

    def epoch(self, number: int, _trace: object = None) -> FrameworkEpoch:
        """Evict the dataset if that is asked for, and return an epoch that is ready to start. Its reads are unseen."""
        index = self._index
        settings = self._settings
        sampler = self._shard_spec.sampler(index, settings, number)
        index.begin_epoch()
        residency = prepare_cache(self._dataset, self._cluster)
        return FrameworkEpoch(self._load(sampler), index, settings, sampler, residency)
