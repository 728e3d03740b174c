"""Builds a graph as a Caffe2 net. `support.py` lists the layers that Caffe2 lacks."""

from __future__ import annotations

from typing import Any

import numpy as np

from dlio.extras import need
from dlio.models import layers
from dlio.models.graph import Arrays, Graph, Node

INPUT = "data"


class Definition:
    """A graph's `net` and its `output`, and in `arrays` the blobs that the net reads.

    The nets for training and for inference have the same names for their weights, and share no other blob.
    """

    def __init__(self, graph: Graph, seed: int, *, training: bool) -> None:
        core = need("caffe2.python.core", "a model in Caffe2")
        self._prefix = "training" if training else "inference"
        self._is_test = int(not training)
        self._overwritable = graph.overwritable()
        self.net = core.Net(self._prefix)
        self.arrays: Arrays = {}
        self.trainable: list[str] = []
        values = {graph.nodes[0]: INPUT}
        for name, node, weights in graph.with_weights(seed):
            blobs = [f"{name}_{role}" for role in weights]
            self.arrays.update(zip(blobs, weights.values()))
            self.trainable += [blob for blob, weight in zip(blobs, node.weights.values()) if weight.trainable]
            values[node] = self._node(node, blobs, [values[source] for source in node.inputs])
        self.output = values[graph.nodes[-1]]

    def _new_blob(self) -> str:
        return str(self.net.NextBlob(self._prefix))

    def add(self, kind: str, *inputs: str, outputs: int = 1, **arguments: Any) -> str:
        """Append an operator, and return the name of its first output."""
        names = [self._new_blob() for _ in range(outputs)]
        getattr(self.net, kind)(list(inputs), names, **arguments)
        return names[0]

    def _reshape(self, x: str, *shape: int) -> str:
        return self.add("Reshape", x, outputs=2, shape=[0, *shape])

    def _node(self, node: Node, weights: list[str], inputs: list[str]) -> str:
        add = self.add
        layer = node.layer
        source = node.inputs[0]
        x = inputs[0]
        space = range(2, 1 + len(source.shape))

        if isinstance(layer, (layers.Convolution, layers.Pooling)):
            window: dict[str, Any] = {"kernels": layer.kernel, "strides": layer.stride, "pads": layer.padding * 2}
            if isinstance(layer, layers.Pooling):
                return add(f"{layer.kind.title()}Pool", x, **window)
            return add("Conv", x, *weights, group=source.shape[0] if layer.depthwise else 1, **window)
        if isinstance(layer, layers.Upsampling):
            return add("ConvTranspose", x, *weights, kernels=layer.factor, strides=layer.factor)
        if isinstance(layer, layers.Dense):
            return add("FC", x, *weights, axis=2 if source.sequence else 1)
        if isinstance(layer, layers.Mean):
            if source.sequence:
                return add("ReduceMean", x, axes=[1], keepdims=0)
            return self._reshape(add("AveragePool", x, global_pooling=True), -1)
        if isinstance(layer, layers.BatchNorm):
            return self._batch_norm(x, weights)
        if isinstance(layer, layers.InstanceNorm):
            return add("InstanceNorm", x, *weights, epsilon=layers.EPSILON)
        if isinstance(layer, layers.LayerNorm):
            return add("LayerNorm", x, *weights, outputs=3, axis=2, epsilon=layers.EPSILON, elementwise_affine=True)
        if isinstance(layer, layers.ResponseNorm):
            return add("LRN", x, outputs=2, size=layer.size, alpha=layer.alpha, beta=layer.beta, bias=layer.k)
        if isinstance(layer, layers.Activation):
            return self._activation(layer.function, x, in_place=source in self._overwritable)
        if isinstance(layer, layers.Dropout):
            return x if self._is_test else add("Dropout", x, outputs=2, ratio=layer.rate, is_test=0)
        if isinstance(layer, layers.Scale):
            return add("Scale", x, scale=layer.factor)
        if isinstance(layer, layers.Add):
            return add("Sum", *inputs)
        if isinstance(layer, layers.Concatenation):
            return add("Concat", *inputs, outputs=2, axis=1)
        if isinstance(layer, layers.ToSequence):
            return self._reshape(add("Transpose", x, axes=[0, *space, 1]), *node.shape)
        if isinstance(layer, layers.Positions):
            return add("Add", x, *weights)
        if isinstance(layer, layers.Attention):
            return self._attention(x, weights, layer.heads, *node.shape)
        raise ValueError(f"there is no builder for the layer {type(layer).__name__}")

    def _batch_norm(self, x: str, weights: list[str]) -> str:
        output = self._new_blob()
        # Training also updates the statistics in place, and keeps the batch's own for the backward pass.
        others = [] if self._is_test else [*weights[2:], self._new_blob(), self._new_blob()]
        options = {"epsilon": layers.EPSILON, "momentum": layers.MOMENTUM, "is_test": self._is_test}
        self.net.SpatialBN([x, *weights], [output, *others], **options)
        return output

    def _activation(self, function: str, x: str, *, in_place: bool) -> str:
        if function == "relu6":
            return self.add("Clip", x, min=0.0, max=6.0)
        if function == "leaky_relu":
            return self.add("LeakyRelu", x, alpha=layers.LEAK)
        if function == "relu" and in_place:
            return str(self.net.Relu(x, x))
        return self.add(function.title(), x)

    def _attention(self, x: str, weights: list[str], heads: int, time: int, width: int) -> str:
        add = self.add
        by_head = [0, 2, 1, 3]
        parts = [self._new_blob() for _ in range(3)]
        self.net.Split(add("FC", x, *weights[:2], axis=2), parts, axis=2)
        query, key, value = (add("Transpose", self._reshape(part, time, heads, -1), axes=by_head) for part in parts)
        scores = add("Scale", add("BatchMatMul", query, key, trans_b=1), scale=float(1 / np.sqrt(width // heads)))
        mixed = add("Transpose", add("BatchMatMul", add("Softmax", scores, axis=3), value), axes=by_head)
        return add("FC", self._reshape(mixed, time, width), *weights[2:], axis=2)
