"""The choice among the features of a tf.Example that TensorFlow wrote."""

import io

import numpy as np
import pytest
from PIL import Image

import dlio
from dlio.errors import UsageError
from tests.support import assert_samples, load, workload

PIXELS = [np.random.default_rng(row).integers(0, 256, (4 + row, 5, 3), np.uint8) for row in range(3)]


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write(*image_names):
    import tensorflow as tf

    with tf.io.TFRecordWriter("a.tfrecord") as writer:
        for row, pixels in enumerate(PIXELS):
            example = tf.train.Example()
            features = example.features.feature
            for number, name in enumerate(image_names):
                features[name].bytes_list.value.append(png(pixels // (number + 1)))
            features["x"].bytes_list.value.append(b"row %d" % row)
            features["names"].bytes_list.value.extend([b"cat", b"dog"])
            features["label"].int64_list.value.append(-row)
            features["boxes"].float_list.value.extend([0.5] * row)
            writer.write(example.SerializeToString())


@pytest.mark.parametrize("names", [["photo"], ["image/encoded", "image/segmentation/class/encoded"]])
def test_the_feature_with_the_image_is_decoded(names):
    write(*names)
    assert_samples(load("a.tfrecord", dataset={"decode_images": True}), PIXELS)


@pytest.mark.parametrize(("names", "message"), [(["left", "right"], "several images.*: left, right"), ([], "no image")])
def test_no_image_or_several_need_a_key(names, message):
    write(*names)
    with pytest.raises(UsageError, match=message):
        load("a.tfrecord", dataset={"decode_images": True})


def test_each_feature_is_a_key_of_the_same_batch():
    write("photo")
    keys = {"key": ["label", "photo", "boxes", "x"]}
    with dlio.Loader(workload("a.tfrecord", dataset=keys, reader={"batch_size": 3})) as loader:
        (batch,) = loader
    assert batch.array().tolist() == [[0], [-1], [-2]]
    assert [sample.tobytes() for sample in batch.field("photo")] == list(map(png, PIXELS))
    assert [sample.tolist() for sample in batch.field("boxes")] == [[], [0.5], [0.5, 0.5]]
    assert [sample.tobytes() for sample in batch.field("x")] == [b"row 0", b"row 1", b"row 2"]


def test_a_list_of_a_sequence_example_is_no_feature():
    import tensorflow as tf

    example = tf.train.SequenceExample()
    example.context.feature["label"].int64_list.value.append(3)
    example.feature_lists.feature_list["rgb"].feature.add().bytes_list.value.append(b"frame")
    with tf.io.TFRecordWriter("a.tfrecord") as writer:
        writer.write(example.SerializeToString())
    with pytest.raises(dlio.DlioError, match=r"no feature named rgb.*one of: label"):
        load("a.tfrecord", dataset={"key": "rgb"})
