"""Small graphs that have every kind of layer between them."""

from dlio.models import layers
from dlio.models.graph import Graph, Node, concatenate, sample


def _strong_response_norm(x):
    return Node(layers.ResponseNorm(alpha=3.0), (x,), x.shape)


def _branches():
    x = sample(3, 6, 5).conv(4, 3)  # used again after its ReLU, which must not overwrite it
    return concatenate(x.relu(), x.batch_norm() + x, x.scale(0.3))


def _activations():
    x = sample(40).scale(5.0)
    return concatenate(*(x.activation(name) for name in ("relu", "relu6", "leaky_relu", "tanh")))


GRAPHS = {
    "convolution": Graph(sample(3, 9, 8).conv(4, 3).conv(5, (1, 5), bias=False).conv(2, 3, same=False)),
    "stride on even and odd lengths": Graph(sample(3, 18, 18).conv(4, 7, 2).conv(4, 3, 2).conv(3, 1, 2)),
    "padding on one axis": Graph(sample(1, 9, 7).conv(4, (3, 7), same=(True, False))),
    "convolution in 1D": Graph(sample(3, 12).conv(4, 3, 2).max_pool(2)),
    "convolution in 3D": Graph(sample(2, 8, 6, 4).conv(3, 3).conv(4, 3, 2).max_pool(2)),
    "depthwise": Graph(sample(4, 8, 6).depthwise(3).depthwise(3, 2)),
    "upsampling": Graph(sample(3, 2, 3, 4).upsample(5, 2)),
    "upsampling in 2D": Graph(sample(3, 2, 3).upsample(5, 2)),
    "flattening": Graph(sample(3, 4, 5).dropout(0.5).dense(7).batch_norm().dense(3)),
    "max pooling of negatives": Graph(sample(3, 8, 8).activation("tanh").max_pool(3, 2, same=True)),
    "max pooling": Graph(sample(3, 11, 8).max_pool(3, 1, same=True).max_pool(3, 2)),
    "average pooling": Graph(sample(3, 7, 6).average_pool(3, same=True).average_pool(2)),
    "mean": Graph(sample(3, 4, 5).mean()),
    "mean in 3D": Graph(sample(3, 4, 5, 2).mean()),
    "batch norm": Graph(sample(3, 4, 5).batch_norm()),
    "instance norm": Graph(sample(3, 4, 5, 2).scale(0.01).instance_norm()),
    "response norm": Graph(_strong_response_norm(sample(8, 4, 5))),
    "activations": Graph(_activations(), "regression"),
    "branches": Graph(_branches()),
    "recurrence": Graph(sample(2, 6, 3).steps().recurrence(5).recurrence(4).dense(3), "ctc"),
    "attention": Graph(sample(12, 5).steps().positions().attention(3).scale(0.01).layer_norm(), "ctc"),
    "mean over time": Graph(sample(4, 5).steps().mean()),
}
