"""The Inception family: image networks whose blocks have parallel branches."""

from dlio.models.graph import Graph, Node, Size, concatenate, sample

_Conv = tuple[int, Size]  # width and kernel
_ROW3 = (1, 3)
_COLUMN3 = (3, 1)
_ROW7 = (1, 7)
_COLUMN7 = (7, 1)


def _mixed(x: Node, width1: int, before3: int, width3: int, before5: int, width5: int, pooled: int) -> Node:
    return concatenate(
        x.conv(width1, 1).relu(),
        x.conv(before3, 1).relu().conv(width3, 3).relu(),
        x.conv(before5, 1).relu().conv(width5, 5).relu(),
        x.max_pool(3, 1, same=True).conv(pooled, 1).relu(),
    )


def googlenet() -> Graph:
    x = sample(3, 224, 224).conv(64, 7, 2).relu().max_pool(3, 2, same=True).response_norm()
    x = x.conv(64, 1).relu().conv(192, 3).relu().response_norm().max_pool(3, 2, same=True)
    x = _mixed(x, 64, 96, 128, 16, 32, 32)
    x = _mixed(x, 128, 128, 192, 32, 96, 64).max_pool(3, 2, same=True)
    x = _mixed(x, 192, 96, 208, 16, 48, 64)
    x = _mixed(x, 160, 112, 224, 24, 64, 64)
    x = _mixed(x, 128, 128, 256, 24, 64, 64)
    x = _mixed(x, 112, 144, 288, 32, 64, 64)
    x = _mixed(x, 256, 160, 320, 32, 128, 128).max_pool(3, 2, same=True)
    x = _mixed(x, 256, 160, 320, 32, 128, 128)
    x = _mixed(x, 384, 192, 384, 48, 128, 128)
    return Graph(x.mean().dropout(0.5).logits(1000))


def _chain(x: Node, *convs: _Conv) -> Node:
    for width, kernel in convs:
        x = x.conv(width, kernel, bias=False).batch_norm().relu()
    return x


def _unpadded(x: Node, width: int, stride: int = 1) -> Node:
    return x.conv(width, 3, stride, same=False, bias=False).batch_norm().relu()


def _pooled(x: Node, width: int) -> Node:
    return _chain(x.average_pool(3, same=True), (width, 1))


def _forked(x: Node, width: int) -> tuple[Node, Node]:
    return _chain(x, (width, _ROW3)), _chain(x, (width, _COLUMN3))


def _halved(x: Node, *branches: tuple[Node, int]) -> Node:
    """Join a strided convolution of each branch, at the width given, to a pooling of `x`."""
    return concatenate(*(_unpadded(branch, width, 2) for branch, width in branches), x.max_pool(3, 2))


def _stem() -> Node:
    return _chain(_unpadded(_unpadded(sample(3, 299, 299), 32, 2), 32), (64, 3))


def _stem3() -> Node:
    return _unpadded(_chain(_stem().max_pool(3, 2), (80, 1)), 192).max_pool(3, 2)


def _block35(x: Node, width: int, pooled: int) -> Node:
    five = _chain(x, (48, 1), (64, 5))
    threes = _chain(x, (64, 1), (96, 3), (96, 3))
    return concatenate(_chain(x, (width, 1)), five, threes, _pooled(x, pooled))


def inception3() -> Graph:
    x = _stem3()
    for pooled in (32, 64, 64):
        x = _block35(x, 64, pooled)
    x = _halved(x, (x, 384), (_chain(x, (64, 1), (96, 3)), 96))
    for width in (128, 160, 160, 192):
        once = _chain(x, (width, 1), (width, _ROW7), (192, _COLUMN7))
        twice = _chain(x, (width, 1), (width, _COLUMN7), (width, _ROW7), (width, _COLUMN7), (192, _ROW7))
        x = concatenate(_chain(x, (192, 1)), once, twice, _pooled(x, 192))
    x = _halved(x, (_chain(x, (192, 1)), 320), (_chain(x, (192, 1), (192, _ROW7), (192, _COLUMN7)), 192))
    for last in (False, True):
        short = _forked(_chain(x, (384, 1)), 384)
        long = _forked(_chain(x, (448, 1), (384, 3)), 384)
        pooled_x = x.max_pool(3, 1, same=True) if last else x.average_pool(3, same=True)
        x = concatenate(_chain(x, (320, 1)), *short, *long, _chain(pooled_x, (192, 1)))
    return Graph(x.mean().logits(1000))


def inception4() -> Graph:
    x = _stem()
    x = _halved(x, (x, 96))
    x = concatenate(_unpadded(_chain(x, (64, 1)), 96), _unpadded(_chain(x, (64, 1), (64, _ROW7), (64, _COLUMN7)), 96))
    x = _halved(x, (x, 192))
    for _ in range(4):
        once = _chain(x, (64, 1), (96, 3))
        twice = _chain(x, (64, 1), (96, 3), (96, 3))
        x = concatenate(_chain(x, (96, 1)), once, twice, _pooled(x, 96))
    x = _halved(x, (x, 384), (_chain(x, (192, 1), (224, 3)), 256))
    for _ in range(7):
        once = _chain(x, (192, 1), (224, _ROW7), (256, _COLUMN7))
        twice = _chain(x, (192, 1), (192, _COLUMN7), (224, _ROW7), (224, _COLUMN7), (256, _ROW7))
        x = concatenate(_chain(x, (384, 1)), once, twice, _pooled(x, 128))
    x = _halved(x, (_chain(x, (192, 1)), 192), (_chain(x, (256, 1), (256, _ROW7), (320, _COLUMN7)), 320))
    for _ in range(3):
        short = _chain(x, (384, 1))
        long = _chain(x, (384, 1), (448, _COLUMN3), (512, _ROW3))
        x = concatenate(_chain(x, (256, 1)), *_forked(short, 256), *_forked(long, 256), _pooled(x, 256))
    return Graph(x.mean().dropout(0.2).logits(1000))


def _residual(x: Node, factor: float, *branches: list[_Conv]) -> Node:
    joined = concatenate(*(_chain(x, *branch) for branch in branches))
    return x + joined.conv(x.shape[0], 1, bias=False, gain=1.0).batch_norm().scale(factor)


def inception_resnet_v2() -> Graph:
    x = _block35(_stem3(), 96, 64)
    for _ in range(10):
        x = _residual(x, 0.17, [(32, 1)], [(32, 1), (32, 3)], [(32, 1), (48, 3), (64, 3)]).relu()
    x = _halved(x, (x, 384), (_chain(x, (256, 1), (256, 3)), 384))
    for _ in range(20):
        x = _residual(x, 0.1, [(192, 1)], [(128, 1), (160, _ROW7), (192, _COLUMN7)]).relu()
    x = _halved(x, (_chain(x, (256, 1)), 384), (_chain(x, (256, 1)), 288), (_chain(x, (256, 1), (288, 3)), 320))
    branches: list[list[_Conv]] = [[(192, 1)], [(192, 1), (224, _ROW3), (256, _COLUMN3)]]
    for _ in range(9):
        x = _residual(x, 0.2, *branches).relu()
    return Graph(_chain(_residual(x, 1.0, *branches), (1536, 1)).mean().dropout(0.2).logits(1000))
