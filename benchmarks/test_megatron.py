"""Megatron's pairs, beside a memory map that is sliced for each sequence, as megatron-core's IndexedDataset does."""

import numpy as np

from benchmarks.reading import check_linear_indexing, generate, shuffled_epoch, shuffled_in_two_threads

TOKENS = {"format": "megatron", "num_files_train": 1, "record_element_type": "uint16"}


def test_read_megatron(beside):
    count = 100_000
    generate("data", **TOKENS, num_samples_per_file=count, record_length_bytes=2048, record_length_bytes_stdev=600)
    index = np.memmap("data/train/img_0_of_1.idx", mode="r")
    lengths = np.frombuffer(index, "<i4", count, 34)
    pointers = np.frombuffer(index, "<i8", count, 34 + 4 * count)
    tokens = memoryview(np.memmap("data/train/img_0_of_1.bin", mode="r"))

    def sequence(number):
        """A view reads nothing, so it is copied, as a batch would copy it."""
        return np.frombuffer(tokens, np.uint16, lengths[number], pointers[number]).copy()

    ours = shuffled_epoch("data/train", 256)
    peer = shuffled_in_two_threads(sequence, count)
    assert ours() == peer() == count
    beside(ours, "numpy.memmap by sequence", peer, count, "samples")


def test_megatron_indexing_grows_linearly(benchmark, note):
    for folder, count in {"small": 300_000, "large": 3_000_000}.items():
        generate(folder, **TOKENS, num_samples_per_file=count, record_length_bytes=8, record_length_bytes_stdev=4)
    check_linear_indexing(benchmark, note, "small/train", "large/train")
