"""Builds a graph as a Caffe network. `support.py` lists the layers that Caffe lacks."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from dlio.extras import need
from dlio.models import layers
from dlio.models.graph import Arrays, Graph, Node, size_of

if TYPE_CHECKING:
    from numpy.typing import NDArray

INPUT = "data"
TARGETS = "targets"
LOSS = "loss"
# Caffe keeps a decaying sum of the batches' statistics, and the sum of their shares. That one settles at this value.
_STATISTICS_SUM = 1 / (1 - layers.MOMENTUM)


class Definition:
    """A graph's `net`, which is a NetParameter, and in `blobs` the values of each layer that has any."""

    def __init__(self, graph: Graph, seed: int, batch: int) -> None:
        self._proto = need("caffe.proto.caffe_pb2", "a model in Caffe")
        self._graph = graph
        self._batch = batch
        self._overwritable = graph.overwritable()
        self.net = self._proto.NetParameter()
        self.blobs: dict[str, list[NDArray[np.float32]]] = {}
        self.frozen: set[str] = set()  # the layers whose values are not trained
        self._add("Input", INPUT, input_param={"shape": [{"dim": [batch, *graph.input_shape]}]})
        values = {graph.nodes[0]: INPUT}
        for name, node, weights in graph.with_weights(seed):
            values[node] = self._node(name, node, weights, [values[source] for source in node.inputs])
        self._output = values[graph.nodes[-1]]

    def with_loss(self, target_shape: tuple[int, ...]) -> Any:
        """Return a copy of the net that also takes `TARGETS`, and ends in `LOSS`."""
        net = self._proto.NetParameter()
        net.CopyFrom(self.net)
        shape = [{"dim": [self._batch, *target_shape]}]
        net.layer.add(type="Input", name=TARGETS, top=[TARGETS], input_param={"shape": shape})
        loss = net.layer.add(type="SoftmaxWithLoss", name=LOSS, bottom=[self._output, TARGETS], top=[LOSS])
        loss.loss_weight.append(1)
        if self._graph.loss == "regression":  # Caffe's is half the sum over a sample's values
            loss.type = "EuclideanLoss"
            loss.loss_weight[0] = 2 / size_of(target_shape)
        return net

    def _add(self, kind: str, name: str, *inputs: str, in_place: bool = False, **fields: Any) -> str:
        """Append a layer, and return the name of its output."""
        output = inputs[0] if in_place else name
        self.net.layer.add(type=kind, name=name, bottom=inputs, top=[output], **fields)
        return output

    def _node(self, name: str, node: Node, weights: Arrays, inputs: list[str]) -> str:
        add = self._add
        layer = node.layer
        source = node.inputs[0]
        x = inputs[0]
        in_place = source in self._overwritable
        if weights:
            self.blobs[name] = list(weights.values())

        if isinstance(layer, layers.Convolution):
            window = {"kernel_size": layer.kernel, "stride": layer.stride, "pad": layer.padding}
            options: dict[str, Any] = {
                "group": source.shape[0] if layer.depthwise else 1,
                "bias_term": "bias" in weights,
            }
            return add("Convolution", name, x, convolution_param={"num_output": node.shape[0], **window, **options})
        if isinstance(layer, layers.Upsampling):
            options = {"num_output": node.shape[0], "kernel_size": layer.factor, "stride": layer.factor}
            return add("Deconvolution", name, x, convolution_param=options)
        if isinstance(layer, layers.Dense):
            return add("InnerProduct", name, x, inner_product_param={"num_output": node.shape[0]})
        if isinstance(layer, layers.Pooling):
            return self._pooling(name, node, layer, x)
        if isinstance(layer, layers.Mean):
            if len(source.shape) != 3:
                return add("Reduction", name, x, reduction_param={"operation": "MEAN", "axis": 2})
            x = add("Pooling", name, x, pooling_param={"pool": "AVE", "global_pooling": True})
            return add("Flatten", f"{name}_flat", x)
        if isinstance(layer, layers.BatchNorm):
            statistics = (weights["running_mean"], weights["running_var"], np.ones(1, np.float32))
            self.blobs[name] = [values * _STATISTICS_SUM for values in statistics]
            self.frozen.add(name)
            options = {"eps": layers.EPSILON, "moving_average_fraction": layers.MOMENTUM}
            x = add("BatchNorm", name, x, in_place=in_place, batch_norm_param=options)
            self.blobs[f"{name}_affine"] = [weights["weight"], weights["bias"]]
            return add("Scale", f"{name}_affine", x, in_place=True, scale_param={"bias_term": True})
        if isinstance(layer, layers.ResponseNorm):
            options = {"local_size": layer.size, "alpha": layer.alpha, "beta": layer.beta, "k": layer.k}
            return add("LRN", name, x, lrn_param=options)
        if isinstance(layer, layers.Activation):
            return self._activation(name, layer.function, x, in_place=in_place)
        if isinstance(layer, layers.Dropout):
            return add("Dropout", name, x, dropout_param={"dropout_ratio": layer.rate})
        if isinstance(layer, layers.Scale):
            return add("Power", name, x, power_param={"scale": layer.factor})
        if isinstance(layer, layers.Add):
            return add("Eltwise", name, *inputs)
        if isinstance(layer, layers.Concatenation):
            return add("Concat", name, *inputs)
        raise ValueError(f"there is no builder for the layer {type(layer).__name__}")

    def _activation(self, name: str, function: str, x: str, *, in_place: bool) -> str:
        add = self._add
        if function == "tanh":
            return add("TanH", name, x)
        slope = layers.LEAK if function == "leaky_relu" else 0
        x = add("ReLU", name, x, in_place=in_place, relu_param={"negative_slope": slope})
        if function != "relu6":
            return x
        # Caffe 1.0 cannot clip, so this is 6 - relu(6 - x).
        mirror = {"scale": -1, "shift": 6}
        x = add("ReLU", f"{name}_clip", add("Power", f"{name}_mirror", x, power_param=mirror), in_place=True)
        return add("Power", f"{name}_back", x, power_param=mirror)

    def _pooling(self, name: str, node: Node, layer: layers.Pooling, x: str) -> str:
        """Caffe rounds the count of windows up and averages over the padding too. Further layers undo both."""
        options: dict[str, Any] = {"pool": "MAX" if layer.kind == "max" else "AVE"}
        for field, (height, width) in (("kernel", layer.kernel), ("stride", layer.stride), ("pad", layer.padding)):
            options.update({f"{field}_h": height, f"{field}_w": width})
        x = self._add("Pooling", name, x, pooling_param=options)
        axes = list(zip(node.inputs[0].shape[1:], layer.kernel, layer.stride, layer.padding))
        if any((length + 2 * pad - size) % step for length, size, step, pad in axes):
            wanted = self._add(
                "DummyData", f"{name}_size", dummy_data_param={"shape": [{"dim": [1, 1, *node.shape[1:]]}]}
            )
            x = self._add("Crop", f"{name}_crop", x, wanted)
        if layer.kind == "max" or not any(layer.padding):
            return x
        inside = []  # for each axis, the count of a window's points that are not padding
        for (length, size, step, pad), windows in zip(axes, node.shape[1:]):
            starts = np.arange(windows) * step - pad
            inside.append(np.minimum(starts + size, length) - np.maximum(starts, 0))
        name = f"{name}_edges"
        self.blobs[name] = [(size_of(layer.kernel) / np.outer(*inside)).astype(np.float32)]
        self.frozen.add(name)
        return self._add("Scale", name, x, param=[{"lr_mult": 0}], scale_param={"axis": 2, "num_axes": 2})
