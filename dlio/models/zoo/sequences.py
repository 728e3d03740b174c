"""Networks for text and speech."""

from dlio.models.graph import Graph, concatenate, sample


def text_cnn() -> Graph:
    words = sample(1, 59, 128)
    x = concatenate(*(words.conv(128, (height, 128), same=(True, False)) for height in (1, 3, 5)))
    return Graph(x.relu().max_pool((59, 1)).logits(10))


def deep_speech2() -> Graph:
    x = sample(1, 200, 161).conv(32, (11, 41), (3, 2), bias=False).batch_norm().relu()
    x = x.conv(32, (11, 21), (1, 2), bias=False).batch_norm().relu().steps()
    for _ in range(3):
        x = x.recurrence(2048)
    return Graph(x.logits(842), "ctc")


def transformer() -> Graph:
    x = sample(64, 128).steps().dense(256, gain=1.0).positions()
    for _ in range(4):
        x = (x + x.attention(4).dropout(0.1)).layer_norm()
        x = (x + x.dense(1024).relu().dense(256, gain=1.0).dropout(0.1)).layer_norm()
    return Graph(x.mean().logits(10))
