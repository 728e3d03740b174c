"""A job that knows nothing of dlio, and takes its batches in a loop, through Keras, and inside a graph."""

import keras
import tensorflow as tf

with tf.io.TFRecordWriter("data.tfrecord") as writer:
    for _ in range(10):
        writer.write(bytes(400))
samples = tf.data.TFRecordDataset("data.tfrecord").map(lambda text: (tf.io.decode_raw(text, tf.float32)[:100], 1.0))
samples = samples.map(lambda x, y: (tf.reshape(x, [100]), y))
in_fours = samples.batch(4)
for _ in in_fours:
    pass
model = keras.Sequential([keras.Input((100,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
model.fit(samples.batch(6), verbose=0, shuffle=False)
tf.function(lambda batches: next(batches))(iter(in_fours))
