"""Networks that are one chain of layers."""

from collections.abc import Sequence

from dlio.models.graph import Graph, Node, sample
from dlio.models.layers import Shape


def perceptron(shape: Shape, widths: Sequence[int], classes: int) -> Graph:
    x = sample(*shape)
    for width in widths:
        x = x.dense(width).relu()
    return Graph(x.logits(classes))


def _convs(x: Node, widths: Sequence[int]) -> Node:
    for width in widths:
        x = x.conv(width, 3).relu()
    return x


def _classifier(x: Node, first_width: int = 4096) -> Graph:
    return Graph(x.dense(first_width).relu().dropout(0.5).dense(4096).relu().dropout(0.5).logits(1000))


def alexnet() -> Graph:
    x = sample(3, 227, 227).conv(96, 11, 4, same=False).relu().response_norm().max_pool(3, 2)
    x = x.conv(256, 5).relu().response_norm().max_pool(3, 2)
    return _classifier(_convs(x, [384, 384, 256]).max_pool(3, 2))


def alexnet_owt() -> Graph:
    x = sample(3, 227, 227).conv(64, 11, 4, same=False).relu().max_pool(3, 2)
    x = x.conv(192, 5).relu().max_pool(3, 2)
    return _classifier(_convs(x, [384, 256, 256]).max_pool(3, 2))


def overfeat() -> Graph:
    x = sample(3, 231, 231).conv(96, 11, 4, same=False).relu().max_pool(2)
    x = x.conv(256, 5, same=False).relu().max_pool(2)
    return _classifier(_convs(x, [512, 1024, 1024]).max_pool(2), 3072)


def vgg(depths: Sequence[int]) -> Graph:
    x = sample(3, 224, 224)
    for depth, width in zip(depths, [64, 128, 256, 512, 512], strict=True):
        x = _convs(x, [width] * depth).max_pool(2)
    return _classifier(x)
