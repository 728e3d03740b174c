"""Networks for volumes."""

from dlio.models.graph import Graph, Node, concatenate, sample


def _double_conv(x: Node, width: int, stride: int = 1) -> Node:
    x = x.conv(width, 3, stride, bias=False).instance_norm().relu()
    return x.conv(width, 3, bias=False).instance_norm().relu()


def unet3d() -> Graph:
    levels = [_double_conv(sample(1, 128, 128, 128), 32)]
    for width in (64, 128, 256, 320, 320):
        levels.append(_double_conv(levels[-1], width, 2))
    x = levels.pop()
    for level in reversed(levels):
        width = level.shape[0]
        x = _double_conv(concatenate(x.upsample(width, 2), level), width)
    return Graph(x.conv(3, 1, gain=0.1))


def cosmoflow() -> Graph:
    x = sample(4, 128, 128, 128)
    for width in (32, 64, 128, 256, 512):
        x = x.conv(width, 3, gain=1.0).activation("leaky_relu").max_pool(2)
    for width in (128, 64):
        x = x.dense(width, gain=1.0).activation("leaky_relu").dropout(0.5)
    return Graph(x.dense(4, gain=0.1).activation("tanh").scale(1.2), "regression")
