"""`dataset.decode_images` inside containers, and of awkward images. Pillow is the oracle."""

import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import dlio
from tests.pipeline.test_keys import write_tar
from tests.support import assert_read, generate, load, run, workload


def picture(seed, kind="JPEG", shape=None, **options):
    values = np.random.default_rng(seed).integers(0, 256, shape or (16 + seed, 24 - seed, 3), np.uint8)
    Image.fromarray(values).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def pixels(encoded):
    return np.asarray(Image.open(io.BytesIO(encoded)).convert("RGB"))


IMAGES = [picture(seed, ("JPEG", "PNG", "WEBP")[seed % 3]) for seed in range(12)]


def write(container, images=IMAGES):
    Path("data").mkdir()
    if container == "tar":
        write_tar("data/all", {"jpg": images, "cls": [b"7"] * len(images)})
    elif container == "parquet":
        pq.write_table(pa.table({"image": images}), "data/all.parquet", row_group_size=5)
    elif container == "arrow":
        table = pa.table({"image": images})
        with pa.ipc.new_stream("data/all.arrow", table.schema) as writer:
            writer.write_table(table, max_chunksize=5)
    elif container == "files":
        for number, image in enumerate(images):
            Path(f"data/{number:02}.{Image.open(io.BytesIO(image)).format.lower()}").write_bytes(image)
    else:
        import tensorflow as tf

        with tf.io.TFRecordWriter("data/all.tfrecord") as writer:
            for image in images:
                feature = {"image/encoded": {"bytes_list": {"value": [image]}}, "label": {"int64_list": {"value": [1]}}}
                writer.write(tf.train.Example(features={"feature": feature}).SerializeToString())


@pytest.mark.parametrize("container", ["tar", "parquet", "arrow", "tfrecord", "files"])
def test_images_are_decoded_inside_a_container(container):
    write(container)
    assert_read("data", list(map(pixels, IMAGES)), decode_images=True)
    shuffled = run(dataset={"decode_images": True}, reader={"access": "stream", "sample_shuffle": "seed"})
    assert shuffled["train"]["sample_bytes"] == sum(pixels(image).nbytes for image in IMAGES)


def test_decoded_images_are_resized_and_those_of_one_size_are_stacked():
    images = [picture(seed, shape=(8, 6, 3)) for seed in range(5)]
    write("tar", images)
    with dlio.Loader(workload(dataset={"decode_images": True}, reader={"batch_size": 5})) as loader:
        np.testing.assert_array_equal(next(loader).array(), np.stack(list(map(pixels, images))), strict=True)
    resized = [np.resize(pixels(image), 200) for image in images]
    assert_read("data", resized, decode_images=True, record_length_bytes_resize=200)


def test_images_of_one_length_and_two_shapes_are_not_stacked():
    write("tar", [picture(0, shape=(8, 6, 3)), picture(1, shape=(6, 8, 3))])
    loader = dlio.Loader(workload(dataset={"decode_images": True}, reader={"batch_size": 2}))
    with loader, pytest.raises(dlio.DlioError, match="cannot be stacked"):
        next(loader).array()


def test_a_further_key_is_decoded_only_if_it_holds_images():
    Path("data").mkdir()
    write_tar("data/all", {"jpg": IMAGES[:2], "png": IMAGES[2:4], "cls": [b"7", b"GIF89a is a format"]})
    keys = workload(dataset={"decode_images": True, "key": ["jpg", "png", "cls"]}, reader={"batch_size": 2})
    with dlio.Loader(keys) as loader:
        batch = next(loader)
    np.testing.assert_array_equal(batch.field("png")[1], pixels(IMAGES[3]), strict=True)
    assert [label.tobytes() for label in batch.field("cls")] == [b"7", b"GIF89a is a format"]


def test_a_damaged_image_is_named_with_its_container():
    write("tar", [IMAGES[0], IMAGES[1][:100], IMAGES[2]])
    with pytest.raises(dlio.DlioError, match=r"all\.tar is truncated or corrupt at offset \d+: its sample 1 is no"):
        load(dataset={"decode_images": True})
    assert sorted(load(dataset={"decode_images": True}, reader={"on_error": "skip"})) == [0, 2]


def test_what_holds_no_images_is_refused():
    generate("tfrecord")
    with pytest.raises(dlio.DlioError, match="noise, and no images"):
        load(dataset={"decode_images": True})
    pq.write_table(pa.table({"value": [1.5]}), "numbers.parquet")
    with pytest.raises(dlio.DlioError, match=r"dataset\.(key|decode_images)"):
        load("numbers.parquet", dataset={"decode_images": True})


@pytest.mark.parametrize("container", ["tar", "files"])
def test_sixteen_bits_are_scaled_and_not_clipped(container):
    depth = np.linspace(0, 65_535, 16 * 24).astype(np.uint16).reshape(16, 24)
    Image.fromarray(depth).save(file := io.BytesIO(), "PNG")
    write(container, [file.getvalue()])
    (sample,) = load(dataset={"decode_images": True}).values()
    assert np.abs(sample - depth[..., None] / 257).max() <= 1


def with_chunk(png, name, body):
    chunk = struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))
    return png[:33] + chunk + png[33:]


@pytest.mark.parametrize(
    ("clean", "awkward"),
    [
        (IMAGES[1], with_chunk(IMAGES[1], b"zTXt", b"note\0\0" + zlib.compress(bytes(5 << 20)))),
        (IMAGES[1], with_chunk(IMAGES[1], b"iCCP", b"profile\0\7broken")),
        (IMAGES[0], IMAGES[0][:2] + b"\xff\xe2\0\x10ICC_PROFILE\0\1\1"[:16] + b"\0\0" + IMAGES[0][2:]),
        (IMAGES[0], IMAGES[0][:2] + (b"\xff\xe1\xff\xffExif\0\0" + bytes(65_527)) * 3 + IMAGES[0][2:]),
    ],
    ids=["large-text", "broken-profile", "short-profile", "long-broken-exif"],
)
def test_a_sound_picture_is_decoded_whatever_its_metadata(clean, awkward):
    Path("one.jpg").write_bytes(awkward)
    assert_read("one.jpg", [pixels(clean)], decode_images=True)


def test_a_cut_jpeg_is_found_despite_its_thumbnail():
    photo = picture(1, shape=(96, 96, 3), exif=b"Exif\0\0" + picture(0, shape=(8, 8, 3)))
    Path("whole.jpg").write_bytes(photo + b"what a camera appends")
    assert len(load("whole.jpg")) == 1
    for length in (len(photo) // 2, photo.index(b"\xff\xd9") + 2):
        Path("cut.jpg").write_bytes(photo[:length])
        with pytest.raises(dlio.DlioError, match=r"cut\.jpg .* has no end"):
            load("cut.jpg")


@pytest.mark.parametrize("kind", ["WEBP", "GIF", "BMP", "TIFF"])
def test_an_image_of_another_kind_that_is_named_jpg(kind):
    Path("data").mkdir()
    images = [picture(0), picture(1, kind)]
    for number, image in enumerate(images):
        Path(f"data/{number}.jpg").write_bytes(image)
    assert_read("data", list(map(pixels, images)), decode_images=True)


def converted(mode, **options):
    Image.open(io.BytesIO(picture(3, "PNG", (37, 53, 3)))).convert(mode).save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


def with_sampling(factors):
    """A JPEG whose luma has other sampling factors. With as many blocks in a unit, its scan still decodes."""
    jpeg = picture(4, shape=(64, 64, 3), subsampling=2 if factors in (0x41, 0x14) else 1)
    at = jpeg.index(b"\xff\xc0") + 11
    return jpeg[:at] + bytes([factors]) + jpeg[at + 1 :]


SOUND_JPEGS = [
    *(converted("RGB", subsampling=kind, progressive=in_passes) for kind in range(3) for in_passes in (False, True)),
    converted("RGB", keep_rgb=True),
    converted("RGB", restart_marker_blocks=2),
    converted("L"),
    converted("L", progressive=True),
    picture(5, shape=(1, 1, 3)),
    with_sampling(0x12),
    with_sampling(0x41),
]
ODD_JPEGS = [
    converted("CMYK"),
    with_sampling(0x14),
    IMAGES[0][:20] + b"stray" + IMAGES[0][20:],
    IMAGES[0][:-40] + IMAGES[0][-2:],  # libjpeg warns that the scan ends early, and Pillow accepts that.
]


@pytest.mark.parametrize("container", ["tar", "files"])
def test_every_kind_of_jpeg_has_the_pixels_that_pillow_gives(container):
    images = [*ODD_JPEGS[:2], *SOUND_JPEGS, *ODD_JPEGS[2:]]
    write(container, images)
    assert_read("data", list(map(pixels, images)), decode_images=True)


@pytest.mark.parametrize("container", ["tar", "files"])
def test_a_sound_jpeg_is_indexed_and_decoded_without_pillow(container, monkeypatch):
    write(container, SOUND_JPEGS)
    wanted = list(map(pixels, SOUND_JPEGS))
    monkeypatch.delattr(Image, "open")
    assert_read("data", wanted, decode_images=True)


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("missing", [2, 3, 500])
def test_a_cut_jpeg_is_found_inside_a_container(progressive, missing):
    photo = picture(1, shape=(96, 96, 3), progressive=progressive)
    write("tar", [IMAGES[0], photo[:-missing], IMAGES[3]])
    with pytest.raises(dlio.DlioError, match=r"all\.tar is truncated or corrupt at offset \d+: its sample 1 is no"):
        load(dataset={"decode_images": True})
    kept = load(dataset={"decode_images": True}, reader={"on_error": "skip"})
    assert sorted(kept) == [0, 2]
    np.testing.assert_array_equal(kept[2], pixels(IMAGES[3]), strict=True)


@pytest.mark.parametrize("container", ["tar", "folder"])
@pytest.mark.parametrize(("within", "claim", "reason"), [(5, b"\xff\0\xff\0", "exceeds limit"), (4, b"\x0c", "Pillow")])
def test_a_jpeg_that_claims_billions_of_pixels_or_twelve_bits_is_refused(container, within, claim, reason):
    at = IMAGES[0].index(b"\xff\xc0") + within
    jpeg = IMAGES[0][:at] + claim + IMAGES[0][at + len(claim) :]
    if container == "tar":
        write("tar", [jpeg])
    else:
        Path("data").mkdir()
        Path("data/one.jpg").write_bytes(jpeg)
    with pytest.raises(dlio.DlioError, match=reason):
        load(dataset={"decode_images": True})
