"""MosaicML's shards, beside the reader of mosaicml-streaming."""

import pytest

from benchmarks.reading import check_linear_indexing, generate, shuffled_epoch, shuffled_in_two_threads
from tests.oracles import mosaic


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("each", "size", "batch"), [(4000, 4096, 256), (500, 114_660, 64)], ids=["4KiB", "112KiB"])
def test_read_mds(beside, each, size, batch):
    streaming = mosaic()
    lengths = {"record_length_bytes": size, "record_length_bytes_stdev": size // 4}
    generate("data", format="mds", num_files_train=4, num_samples_per_file=each, **lengths)
    ours = shuffled_epoch("data/train", batch)
    peer = shuffled_in_two_threads(streaming.LocalDataset("data/train").get_item, 4 * each)
    assert ours() == peer() == 4 * each
    beside(ours, "streaming.LocalDataset", peer, 4 * each, "samples")


def test_mds_indexing_grows_linearly(benchmark, note):
    lengths = {"record_length_bytes": 64, "record_length_bytes_stdev": 16}
    for folder, files in {"small": 30, "large": 300}.items():
        generate(folder, format="mds", num_files_train=files, num_samples_per_file=3000, **lengths)
    check_linear_indexing(benchmark, note, "small/train", "large/train")
