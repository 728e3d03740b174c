"""The built-in networks."""

import difflib
from collections.abc import Callable
from functools import partial

from dlio.errors import UsageError
from dlio.models.graph import Graph
from dlio.models.zoo import inception, plain, residual, sequences, volumes

_NETWORKS: dict[str, Callable[[], Graph]] = {
    "acoustic_model": partial(plain.perceptron, (540,), [2048] * 5, 8192),
    "alexnet": plain.alexnet,
    "alexnet_owt": plain.alexnet_owt,
    "cosmoflow": volumes.cosmoflow,
    "deep_mnist": partial(plain.perceptron, (1, 28, 28), [2500, 2000, 1500, 1000, 500], 10),
    "deep_speech2": sequences.deep_speech2,
    "densenet121": residual.densenet121,
    "googlenet": inception.googlenet,
    "inception3": inception.inception3,
    "inception4": inception.inception4,
    "inception_resnet_v2": inception.inception_resnet_v2,
    "mobilenet_v2": residual.mobilenet_v2,
    "overfeat": plain.overfeat,
    "resnet18": partial(residual.resnet, [2, 2, 2, 2], bottleneck=False),
    "resnet34": partial(residual.resnet, [3, 4, 6, 3], bottleneck=False),
    "resnet50": partial(residual.resnet, [3, 4, 6, 3]),
    "resnet101": partial(residual.resnet, [3, 4, 23, 3]),
    "resnet152": partial(residual.resnet, [3, 8, 36, 3]),
    "resnet200": partial(residual.resnet, [3, 24, 36, 3]),
    "resnet269": partial(residual.resnet, [3, 30, 48, 8]),
    "sensor_net": partial(plain.perceptron, (784,), [1024] * 3, 16),
    "text_cnn": sequences.text_cnn,
    "transformer": sequences.transformer,
    "unet3d": volumes.unet3d,
    "vgg11": partial(plain.vgg, [1, 1, 2, 2, 2]),
    "vgg13": partial(plain.vgg, [2, 2, 2, 2, 2]),
    "vgg16": partial(plain.vgg, [2, 2, 3, 3, 3]),
    "vgg19": partial(plain.vgg, [2, 2, 4, 4, 4]),
}


def names() -> list[str]:
    return list(_NETWORKS)


def graph_named(name: str) -> Graph:
    if name not in _NETWORKS:
        nearest = "".join(f"The nearest is {match}. " for match in difflib.get_close_matches(name, _NETWORKS, 1))
        raise UsageError(f"no built-in model is named {name}. {nearest}`dlio models` lists them.")
    return _NETWORKS[name]()
