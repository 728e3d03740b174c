"""JPEG and PNG, with Pillow and TensorFlow as the oracles."""

import io
import lzma
import re
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import dlio
from tests.support import assert_read, flip, generate, load, run, workload

IMAGES = ("jpeg", "png")
DECODED = {"decode_images": True}


def pixels(data, mode=None):
    with Image.open(io.BytesIO(bytes(data))) as image:
        return np.asarray(image.convert(mode) if mode else image)


def photographs():
    """A tree like ImageNet's, with its oddities: grey, CMYK, a PNG under a JPEG's name, and bytes after the end."""
    kinds = [("RGB", "JPEG"), ("L", "JPEG"), ("CMYK", "JPEG"), ("RGBA", "PNG"), ("RGB", "JPEG")]
    paths = []
    for number, (mode, kind) in enumerate(kinds):
        path = Path(f"data/train/n0{number // 2}/n0_{number}.{'jpg' if number == 4 else 'JPEG'}")
        path.parent.mkdir(parents=True, exist_ok=True)
        values = np.random.default_rng(number).integers(0, 256, (20 + number, 31, 3), np.uint8)
        Image.fromarray(values).convert(mode).save(path, kind, progressive=number == 0)
        paths.append(path)
    paths[4].write_bytes(paths[4].read_bytes() + b"trailer")
    return paths


@pytest.mark.parametrize("name", IMAGES)
def test_every_size_is_exact_and_both_decoders_agree(name):
    import tensorflow as tf

    for size in (*range(256, 330, 3), 1000, 65_535 + 70, 65_535 + 75, 131_150, 322_957, 3_000_001):
        (path,) = generate(name, 1, 1, size, folder=str(size))
        data = path.read_bytes()
        assert len(data) == size
        decode = tf.io.decode_png if name == "png" else lambda x: tf.io.decode_jpeg(x, dct_method="INTEGER_ACCURATE")
        assert np.array_equal(pixels(data), decode(data).numpy()[..., 0])
        assert size < 60_000 or pixels(data).size > 0.99 * size


@pytest.mark.parametrize("name", IMAGES)
def test_the_image_data_is_unique_noise_from_top_to_bottom(name):
    files = [path.read_bytes() for path in generate(name, 3, 1, 322_957)]
    assert min(len(zlib.compress(files[0])), len(lzma.compress(b"".join(files))) / 3) > 0.995 * 322_957
    bands = np.concatenate([np.array_split(pixels(data)[:480, :480], 20) for data in files])
    assert len({band.tobytes() for band in bands}) == 60
    assert all(60 < band.std() < 80 and 120 < band.mean() < 135 for band in bands)


@pytest.mark.parametrize(("name", "dims"), [(name, dims) for name in IMAGES for dims in ([30, 45], [224, 100, 3])])
def test_dimensions(name, dims):
    paths = generate(name, 2, 1, record_dims=dims)
    assert pixels(paths[0].read_bytes()).shape == tuple(dims)
    assert_read("data", [pixels(path.read_bytes(), "RGB") for path in paths], **DECODED)


@pytest.mark.parametrize("name", IMAGES)
def test_sizes_that_vary(name):
    files = [path.read_bytes() for path in generate(name, 200, 1, 3000, record_length_bytes_stdev=2000)]
    assert np.mean(list(map(len, files))) == pytest.approx(3000, rel=0.1)
    assert np.std(list(map(len, files))) > 1200
    assert_read("data", [np.frombuffer(data, np.uint8) for data in files])
    assert_read("data", [pixels(data, "RGB") for data in files], **DECODED)
    assert len(load(reader={"verify": "content"})) == 200


@pytest.mark.parametrize("place", ["data", "data/train"])
def test_indexing_opens_no_file(place):
    generate("jpeg", 20, 1, 3000, record_length_bytes_stdev=500)
    assert run(place)["index"]["bytes_read"] == 0


def test_a_tree_of_photographs():
    files = [path.read_bytes() for path in photographs()]
    assert_read("data", [np.frombuffer(data, np.uint8) for data in files])
    assert_read("data", [pixels(data, "RGB") for data in files], **DECODED)
    assert run()["io"]["bytes_read"] == sum(map(len, files))


def test_a_file_is_one_sample_whatever_the_keys_say():
    result = run(workflow={"generate_data": True}, dataset={"format": "png", "num_samples_per_file": 3})
    assert result["train"]["samples"] == 8
    assert "dataset.num_samples_per_file has no effect: each file is one sample." in result["warnings"]


@pytest.mark.parametrize("keys", [{"record_length_bytes": 255}, {"record_dims": [3, 224, 224]}, {"record_dims": [9]}])
def test_what_no_image_can_be_is_refused(keys):
    with pytest.raises(dlio.DlioError, match=next(iter(keys))):
        dlio.generate(workload(dataset={"format": "jpeg"} | keys))


@pytest.mark.parametrize("decode", [False, True])
@pytest.mark.parametrize("kept", [0, 2, 100, 2999])
@pytest.mark.parametrize("name", IMAGES)
def test_a_cut_image_is_named(name, kept, decode):
    path = generate(name, 3, 1, 3000)[1]
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(dlio.DlioError, match=re.escape(f"{path} is truncated or corrupt at offset")):
        load("data/train", dataset={"decode_images": decode})


def test_the_checksums_of_a_png():
    flip(generate("png", 2, 1, 3000)[1], 2000)
    with pytest.raises(dlio.DlioError, match=r"img_1_of_2\.png .* fails its CRC-32"):
        load()
    assert len(load(reader={"verify": "none"})) == 2
