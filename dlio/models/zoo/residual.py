"""Image networks whose blocks have a skip connection around them."""

from collections.abc import Sequence

from dlio.models.graph import Graph, Node, concatenate, sample


def _normed(x: Node, width: int, kernel: int, stride: int = 1, *, gain: float = 2.0) -> Node:
    # The batch norm applies the gain, because in training it would cancel a gain in the convolution.
    return x.conv(width, kernel, stride, bias=False, gain=1.0).batch_norm(gain=gain)


def _stem() -> Node:
    return _normed(sample(3, 224, 224), 64, 7, 2).relu().max_pool(3, 2, same=True)


def resnet(depths: Sequence[int], *, bottleneck: bool = True) -> Graph:
    """Version 1.5, whose stride is in the 3x3 convolution. As in DLBS, every stage starts with a projection."""
    x = _stem()
    gain = 1 / sum(depths)  # n blocks then grow the mean square by (1 + 1/n)^n, not 2^n
    for stage, depth in enumerate(depths):
        width = 64 << stage
        for block in range(depth):
            stride = 2 if stage and not block else 1
            if bottleneck:
                y = _normed(_normed(x, width, 1).relu(), width, 3, stride).relu()
                y = _normed(y, 4 * width, 1, gain=gain)
            else:
                y = _normed(_normed(x, width, 3, stride).relu(), width, 3, gain=gain)
            x = (y + (x if block else _normed(x, y.shape[0], 1, stride))).relu()
    return Graph(x.mean().logits(1000))


def densenet121() -> Graph:
    x = _stem()
    for stage, depth in enumerate([6, 12, 24, 16]):
        if stage:
            x = x.batch_norm().relu().conv(x.shape[0] // 2, 1, bias=False).average_pool(2)
        for _ in range(depth):
            y = x.batch_norm().relu().conv(128, 1, bias=False)
            x = concatenate(x, y.batch_norm().relu().conv(32, 3, bias=False))
    return Graph(x.batch_norm().relu().mean().logits(1000))


def mobilenet_v2() -> Graph:
    x = _normed(sample(3, 224, 224), 32, 3, 2).activation("relu6")
    stages = [(16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
    for stage, (width, depth, stride) in enumerate(stages):
        for block in range(depth):
            y = _normed(x, 6 * x.shape[0], 1).activation("relu6") if stage else x
            y = y.depthwise(3, 1 if block else stride).batch_norm().activation("relu6")
            x = _normed(y, width, 1, gain=0.1) + x if block else _normed(y, width, 1, gain=1.0)
    return Graph(_normed(x, 1280, 1).activation("relu6").mean().dropout(0.2).logits(1000))
