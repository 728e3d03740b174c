"""tf.data on TFRecord files: shuffled files, four read at once, a shuffle buffer and a prefetch.

python tf_records.py make FOLDER
python tf_records.py train FOLDER
"""

import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
from training import train_epoch


def make(folder):
    random = np.random.default_rng(0)
    folder.mkdir(parents=True)
    for number in range(16):
        with tf.io.TFRecordWriter(str(folder / f"train-{number:05}-of-00016.tfrecord")) as writer:
            for _ in range(120):
                image = tf.train.BytesList(value=[random.bytes(random.integers(40_000, 80_000))])
                features = tf.train.Features(feature={"image": tf.train.Feature(bytes_list=image)})
                writer.write(tf.train.Example(features=features).SerializeToString())


def parse(record):
    image = tf.io.parse_single_example(record, {"image": tf.io.FixedLenFeature([], tf.string)})["image"]
    return tf.io.decode_raw(image, tf.uint8)[:1024]


def train(folder):
    files = tf.data.Dataset.list_files(str(folder / "*.tfrecord"))
    records = files.interleave(tf.data.TFRecordDataset, cycle_length=4, num_parallel_calls=4)
    batches = records.shuffle(64).map(parse).batch(32).prefetch(2)
    for _ in range(2):
        train_epoch(batches, 0.04)


if __name__ == "__main__":
    {"make": make, "train": train}[sys.argv[1]](Path(sys.argv[2]))
