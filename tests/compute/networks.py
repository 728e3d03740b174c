"""Users' own networks, named as `tests.compute.networks:NAME`."""

from dataclasses import make_dataclass

SEEN = []
ENDING = "logits"
TORCH_ENDINGS = {
    "logits": lambda logits, other: logits,
    "dict": lambda logits, other: {"loss": other.sum(), "logits": logits, "aux": other},
    "dataclass": lambda logits, other: make_dataclass("Output", ["logits"])(logits),
    "after_classes": lambda logits, other: (logits.argmax(1), logits),
    "softmax": lambda logits, other: logits.softmax(1),
    "squeezed": lambda logits, other: logits.squeeze(),
}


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

    network = torch_regressor()
    calls = count()
    network.register_forward_pre_hook(lambda *_: 1 / 0 if next(calls) == 5 and connect().rank == 1 else None)
    return network


def torch_two_heads():
    network = torch_regressor()
    network[1] = type(network[1])(48, 7)
    network.register_forward_hook(lambda module, inputs, output: TORCH_ENDINGS[ENDING](output[:, :5], output[:, 5:]))
    return network


def torch_scalar():
    network = torch_regressor()
    network.register_forward_hook(lambda module, inputs, output: output.mean())
    return network


def keras_two_heads():
    from keras import Input, Model, layers

    inputs = Input((48,))
    logits = layers.Dense(5)(inputs)
    other = layers.Dense(2)(inputs)
    endings = {"logits": logits, "dict": {"logits": logits, "aux": other}, "softmax": layers.Softmax()(logits)}
    return Model(inputs, endings[ENDING])


def keras_regularised():
    from keras import Input, Sequential, layers, regularizers

    return Sequential([Input((48,)), layers.Dense(1, None, False, "ones", kernel_regularizer=regularizers.L2(100))])


def keras_of_tokens():
    from keras import Input, Sequential, layers

    return Sequential([Input((4,), dtype="int32"), layers.Embedding(9, 3)])


def keras_pooling():
    from keras import Input, Sequential, layers

    return Sequential([Input((2, 2, 2, 1)), layers.MaxPool3D(), layers.Flatten(), layers.Dense(2)])


def keras_of_a_known_batch():
    import tensorflow as tf
    from keras import Model, layers

    class Reshaping(Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(2)

        def call(self, inputs):
            return self.dense(tf.reshape(inputs, (inputs.shape[0], -1)))

    return Reshaping()


def keras_unruly():
    """It prints, its float16 gradients overflow on rank 1 alone, and it sends its rank SIGTERM in the tenth call."""
    import os
    import signal
    from itertools import count

    import tensorflow as tf
    from keras import Input, Sequential, layers

    from dlio.cluster import connect

    print("built")
    os.write(1, b"built\n")
    calls = count(1)
    gain = 100.0 if connect().rank else 0.01

    def called():
        if next(calls) == 10:
            os.kill(os.getpid(), signal.SIGTERM)

    def scaled(logits):
        tf.numpy_function(called, [], [])
        return logits * gain

    return Sequential([Input((48,)), layers.Dense(5), layers.Lambda(scaled, output_shape=(5,))])


def keras_classifier():
    from keras import Input, Sequential, layers

    return Sequential([Input((4, 12)), layers.Flatten(), layers.Dense(32, "tanh"), layers.Dense(5)])


def keras_greedy():
    import tensorflow as tf
    from keras import Input, Sequential, layers

    tiled = layers.Lambda(lambda x: tf.reduce_max(tf.tile(x, [2**20, 2**22])) + x, output_shape=(48,))
    return Sequential([Input((48,)), tiled])
