"""Decoded JPEG through `dlio.Loader`, with its set-up, beside simplejpeg in two threads on the same container."""

import io
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import simplejpeg
from PIL import Image

import dlio

BATCH = 32
SHARDS = 4
SIZES = {"500x375": ((500, 375), 512), "64x64": ((64, 64), 8192)}  # width and height, and the count of images


def photograph(rng, size):
    coarse = rng.integers(0, 256, (size[1] // 4, size[0] // 4, 3), np.uint8)
    Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def folder(images):
    """Write the images. Return parts for the peer's threads, and a function that yields the images of one."""
    paths = [Path(f"data/{number}.jpg") for number in range(len(images))]
    for path, image in zip(paths, images, strict=True):
        path.write_bytes(image)
    return [paths[at : at + BATCH] for at in range(0, len(paths), BATCH)], lambda part: map(Path.read_bytes, part)


def tar(images):
    paths = [f"data/{shard}.tar" for shard in range(SHARDS)]
    for shard, path in enumerate(paths):
        with tarfile.open(path, "w") as archive:
            for number, image in enumerate(images[shard::SHARDS]):
                member = tarfile.TarInfo(f"{shard}-{number}.jpg")
                member.size = len(image)
                archive.addfile(member, io.BytesIO(image))

    def members(path):
        with tarfile.open(path) as archive:
            yield from (archive.extractfile(member).read() for member in archive)

    return paths, members


def parquet(images):
    paths = [f"data/{shard}.parquet" for shard in range(SHARDS)]
    for shard, path in enumerate(paths):
        pq.write_table(pa.table({"image": images[shard::SHARDS]}), path, row_group_size=100)
    return paths, lambda path: pq.read_table(path, use_threads=False)["image"].to_pylist()


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("container", [folder, tar, parquet])
def test_decode_jpeg(beside, container, size):
    sides, count = SIZES[size]
    rng = np.random.default_rng(0)
    Path("data").mkdir()
    parts, images_of = container([photograph(rng, sides) for _ in range(64)] * (count // 64))
    reader = {"batch_size": BATCH, "read_threads": 2, "cache": "keep"}
    workload = dlio.load_workload(None, {"dataset": {"data_folder": "data", "decode_images": True}, "reader": reader})

    def ours():
        with dlio.Loader(workload) as loader:
            return sum(map(len, loader))

    def decode(part):
        """It keeps no image, so one block of memory serves them all."""
        return sum(simplejpeg.decode_jpeg(image).size > 0 for image in images_of(part))

    def peer():
        with ThreadPoolExecutor(2) as pool:
            return sum(pool.map(decode, parts))

    assert ours() == peer() == count
    beside(ours, "simplejpeg in two threads", peer, count, "samples")
