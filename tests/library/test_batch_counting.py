"""`dlio.stress` counts a batch rightly, or not at all."""

from collections import UserDict
from dataclasses import dataclass

import numpy as np
import pandas
import pyarrow
import pytest
import scipy.sparse
import tensorflow as tf
import torch
import webdataset
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import BatchSampler, DataLoader, TensorDataset, default_collate

import dlio

pytestmark = pytest.mark.filterwarnings("ignore:.*(Sparse|nested tensors)")

SCENES = [(torch.zeros(3, 8, 8), {"boxes": torch.zeros(3, 4), "labels": torch.zeros(3, dtype=torch.int64)})] * 21
CLIPS = [torch.zeros(5 + number % 7) for number in range(21)]


@dataclass
class Pair:
    inputs: torch.Tensor
    labels: torch.Tensor


class Hostile:
    @property
    def shape(self):
        raise RuntimeError("no shape")

    nbytes = shape


def counted(loader):
    train = dlio.stress(loader).to_dict()["train"]
    return train["samples"], train["sample_bytes"]


def columns(pairs):
    return [list(column) for column in zip(*pairs, strict=True)]


PLAIN = {
    "detection": (SCENES, lambda pairs: tuple(zip(*pairs, strict=True))),
    "detection-lists": (SCENES, lambda pairs: tuple(columns(pairs))),
    "detection-stacked": (SCENES, lambda pairs: (torch.stack(columns(pairs)[0]), columns(pairs)[1])),
    "default": (SCENES, default_collate),
    "views": (SCENES, lambda pairs: ([torch.stack(columns(pairs)[0])] * 2, torch.zeros(len(pairs)))),
    "dataclass": (CLIPS, lambda clips: Pair(pad_sequence(clips, True), torch.zeros(len(clips)))),
    "packed": (CLIPS, lambda clips: pack_sequence(clips, enforce_sorted=False)),
    "nested": (CLIPS, torch.nested.nested_tensor),
    "jagged": (CLIPS, lambda clips: torch.nested.nested_tensor(clips, layout=torch.jagged)),
    "encoding": (CLIPS, lambda clips: UserDict(input_ids=pad_sequence(clips, True), text=["a"] * len(clips))),
    "python-lists": (CLIPS, lambda clips: {"input_ids": [[1, 2, 3]] * len(clips)}),
}
# These could be read in another way, and only a DataLoader's batch size tells.
AMBIGUOUS = {
    "images": (SCENES, lambda pairs: columns(pairs)[0]),
    "clips": (CLIPS, list),
    "with-a-number": (CLIPS, lambda clips: {"x": pad_sequence(clips, True), "longest": 11}),
}


@pytest.mark.parametrize("name", PLAIN | AMBIGUOUS)
def test_a_batch_counts_its_samples(name):
    samples, collate = (PLAIN | AMBIGUOUS)[name]
    loader = DataLoader(samples, batch_size=4, collate_fn=collate)
    assert counted(loader)[0] == 21
    assert counted(list(loader))[0] == (21 if name in PLAIN else None)


@pytest.mark.parametrize("collate", [pad_sequence, lambda clips: torch.cat(clips)[None]], ids=["time-major", "joined"])
def test_a_first_axis_that_is_not_the_loaders_batch_size_is_not_counted(collate):
    assert counted(DataLoader(CLIPS[:20], batch_size=4, collate_fn=collate))[0] is None


def test_one_tensor_in_a_list_and_samples_that_were_never_batched():
    assert counted(DataLoader(TensorDataset(torch.zeros(10, 2)), batch_size=4)) == (10, 80)
    assert counted([{"image": torch.zeros(3, 8, 8), "label": 1}])[0] is None
    assert counted([(np.zeros((3, 8)), "cat")])[0] is None


def test_packed_rows_and_collated_nested_lists_are_not_counted():
    assert counted([{"input_ids": torch.zeros(1, 9), "position_ids": torch.zeros(1, 9)}])[0] is None
    assert counted([default_collate([{"x": [[1, 2], [3, 4]]}] * 4)])[0] is None


def test_ragged_sparse_and_tabular_batches():
    assert counted([tf.ragged.constant([[1, 2], [], [3]])]) == (3, 12)
    assert counted([tf.sparse.eye(8, 1000)]) == (8, None)
    assert counted([scipy.sparse.eye(8, 1000).tocsr()]) == (8, None)
    for layout in (torch.sparse_coo, torch.sparse_csr):
        assert counted([(torch.eye(8, 1000).to_sparse(layout=layout), torch.zeros(8))]) == (8, None)
    assert counted([pandas.DataFrame({"x": range(5)})])[0] == 5
    assert counted([pyarrow.table({"x": range(5)})]) == (5, 40)


def test_nothing_in_a_batch_ends_the_run():
    endless = []
    endless.append(endless)
    assert counted([Hostile()]) == counted([endless]) == (None, None)


def test_each_batch_is_held_to_its_own_size():
    assert counted(DataLoader([torch.zeros(3, 8, 8)] * 10, batch_size=3, collate_fn=list))[0] == 10
    assert counted(DataLoader(CLIPS, batch_sampler=[[0, 1], [2, 3, 4]], collate_fn=pad_sequence))[0] is None


def test_the_first_axis_of_unbatched_tf_data_is_not_counted():
    images = tf.data.Dataset.from_tensor_slices(tf.zeros((10, 3, 8)))
    labelled = tf.data.Dataset.zip(images, tf.data.Dataset.range(10))
    assert counted(images)[0] is None
    assert counted(images.batch(4).unbatch().prefetch(1))[0] is None
    assert counted(labelled)[0] == 10
    assert counted(images.batch(4).map(tf.abs).prefetch(1))[0] == 10
    assert counted(labelled.padded_batch(4))[0] == 10
    assert counted(images.bucket_by_sequence_length(tf.size, [5], [4, 4]))[0] == 10


def test_the_first_axis_of_a_data_loader_that_does_not_batch_is_not_counted():
    images = TensorDataset(torch.zeros(10, 3, 8), torch.zeros(10, 3))
    assert counted(images)[0] is None
    assert counted(DataLoader(images, batch_size=None))[0] is None
    assert counted(DataLoader([(torch.zeros(3, 8), 1)] * 10, batch_size=None))[0] == 10
    assert counted(DataLoader(images, batch_size=None, sampler=BatchSampler(range(10), 4, False)))[0] == 10


def test_a_dataset_that_makes_its_own_batches_is_counted(dlio_dataset):
    def web(*stages):
        return DataLoader(
            webdataset.DataPipeline(lambda: iter([(np.zeros((3, 8)), np.zeros(3))] * 10), *stages), batch_size=None
        )

    assert counted(web(webdataset.batched(4)))[0] == 10
    assert counted(web(webdataset.batched(4), webdataset.unbatched()))[0] is None
    dataset = {"format": "npy", "num_files_train": 2, "num_samples_per_file": 6, "record_length_bytes": 64}
    workload = dlio_dataset(None, {"dataset": dataset, "reader.batch_size": 4})
    for batched, count in ((True, 12), (False, None)):
        assert counted(DataLoader(dlio.torch_dataset(workload, batched=batched), batch_size=None))[0] == count
        assert counted(dlio.torch_dataset(workload, batched=batched))[0] == count
        assert counted(dlio.tf_dataset(workload, batched=batched).prefetch(1))[0] == count
