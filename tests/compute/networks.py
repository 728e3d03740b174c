"""Users' own networks, named as `tests.compute.networks:NAME`."""

SEEN = []


def torch_classifier():
    from torch import nn

    return nn.Sequential(nn.Flatten(), nn.Linear(48, 32), nn.BatchNorm1d(32), nn.Tanh(), nn.Linear(32, 5))


def torch_regressor():
    from torch import nn

    return nn.Sequential(nn.Flatten(), nn.Linear(48, 1))


def torch_spy():
    network = torch_regressor()
    network.register_forward_pre_hook(lambda module, inputs: SEEN.append((module.training, inputs[0].clone())))
    return network


def torch_greedy():
    import torch

    network = torch_regressor()
    network.register_forward_pre_hook(lambda *_: torch.empty(2**50).zero_())
    return network


def torch_failing_on_rank_1():
    from itertools import count

    from dlio.cluster import connect

    network, calls = torch_regressor(), count()
    network.register_forward_pre_hook(lambda *_: 1 / 0 if next(calls) == 5 and connect().rank == 1 else None)
    return network


def keras_classifier():
    from keras import Input, Sequential, layers

    return Sequential([Input((4, 12)), layers.Flatten(), layers.Dense(32, "tanh"), layers.Dense(5)])


def keras_greedy():
    import tensorflow as tf
    from keras import Input, Sequential, layers

    tiled = layers.Lambda(lambda x: tf.reduce_max(tf.tile(x, [2**20, 2**22])) + x, output_shape=(48,))
    return Sequential([Input((48,)), tiled])
