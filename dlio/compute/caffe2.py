"""Training and inference in Caffe2."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from dlio.compute.executor import Floats
from dlio.compute.graph_trainer import GraphTrainer, HostBatch
from dlio.compute.objective import SGD_MOMENTUM
from dlio.errors import UsageError
from dlio.extras import need
from dlio.models import in_caffe2
from dlio.models.loading import one_input, sample_shape

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from dlio.compute.options import ExecutorOptions

core = need("caffe2.python.core", "framework=caffe2")
workspace = need("caffe2.python.workspace", "framework=caffe2")
proto = need("caffe2.proto.caffe2_pb2", "framework=caffe2")

_TARGETS = "targets"
_LOSS = "loss"
_RATE = "learning_rate"
_STEPS = "steps"
_ADAM_EPSILON = 1e-8  # as in the other frameworks
_WITH_WEIGHTS = ("Conv", "FC", "SpatialBN", "InstanceNorm", "PRelu")  # all their inputs after the first are weights


def _read_net(path: str) -> Any:
    net = proto.NetDef()
    try:
        net.ParseFromString(Path(path).read_bytes())
    except need("google.protobuf.message", "framework=caffe2").DecodeError:
        net.Clear()
    if not net.op:
        raise UsageError(f"{path} is not a whole Caffe2 net. Save a NetDef with SerializeToString.")
    lacking = sorted({op.type for op in net.op if not core.IsOperator(op.type)})
    if lacking:
        raise UsageError(f"this Caffe2 has no operator {', '.join(lacking)}, which {path} needs.")
    return net


class Caffe2(GraphTrainer):
    """Runs nets in the worker's one workspace: for inference, for the gradients and for the update."""

    def __init__(self, options: ExecutorOptions) -> None:
        super().__init__(options)
        self.version = str(need("torch", "framework=caffe2").__version__)
        self.build = f"Caffe2 of PyTorch {self.version}{' with CUDA' if workspace.has_cuda_support else ''}"
        self._check_gpu(has_cuda=workspace.has_cuda_support, gpus=workspace.NumCudaDevices())
        kind = proto.CPU if self._gpu is None else proto.CUDA
        self._device = core.DeviceOption(kind, self._gpu or 0)
        self._input = in_caffe2.INPUT
        self._held: HostBatch | None = None  # the batch that the input blobs hold
        if self._graph:
            self._load_graph()
        else:
            self._load_files()

    def _placed(self, net: Any) -> Any:
        """Put a NetDef on this rank's device, whichever it was saved for."""
        net.device_option.CopyFrom(self._device)
        for number, op in enumerate(net.op):
            op.ClearField("device_option")
            if op.type == "Dropout":  # each has a generator of its own
                op.device_option.CopyFrom(self._device)
                op.device_option.random_seed = self._dropout_seed + number
            if self._graph and self._gpu is not None:  # an operator that cuDNN lacks keeps its usual kernel
                op.engine = "CUDNN"
        return net

    def _create(self, net: Any) -> str:
        workspace.CreateNet(self._placed(net))
        return str(net.name)

    def _put(self, name: str, values: NDArray[Any]) -> None:
        workspace.FeedBlob(name, values, self._device)

    def _load_graph(self) -> None:
        assert self._graph
        definition = in_caffe2.Definition(self._graph, self._options.seed, training=False)
        for name, values in definition.arrays.items():
            self._put(name, values)
        self._trainable = definition.trainable
        self.parameters = sum(definition.arrays[name].size for name in self._trainable)
        workspace.CreateBlob(self._input)
        self._inference = self._create(definition.net.Proto())
        self._outputs = [definition.output]
        if self._objective:
            self._prepare_gradients(in_caffe2.Definition(self._graph, self._options.seed, training=True))
            self._prepare_update(definition.arrays)

    def _prepare_gradients(self, definition: in_caffe2.Definition) -> None:
        assert self._objective
        net = definition.net
        if self._objective.loss == "regression":
            squares = definition.add("Sqr", definition.add("Sub", definition.output, _TARGETS))
            net.AveragedLoss(definition.add("FlattenToVec", squares), _LOSS)
        else:
            net.SoftmaxWithLoss([definition.output, _TARGETS], ["probabilities", _LOSS])
        gradients = net.AddGradientOperators([_LOSS])
        self._gradients = [str(gradients[name]) for name in self._trainable]
        workspace.CreateBlob(_TARGETS)
        self._backward = self._create(net.Proto())

    def _prepare_update(self, arrays: dict[str, Floats]) -> None:
        keys = self._options.keys
        is_adam = keys.optimizer == "adam"
        net = core.Net("update")
        # Caffe2's Adam adds its step to the weights, and its SGD subtracts it.
        self._put(_RATE, np.array([-keys.learning_rate if is_adam else keys.learning_rate], np.float32))
        workspace.FeedBlob(_STEPS, np.zeros(1, np.int64))  # always on the CPU
        for name, gradient in zip(self._trainable, self._gradients):
            moments = [f"{name}_moment{number}" for number in range(2 if is_adam else 1)]
            for moment in moments:
                self._put(moment, np.zeros_like(arrays[name]))
            if is_adam:
                net.Adam([name, *moments, gradient, _RATE, _STEPS], [name, *moments], epsilon=_ADAM_EPSILON)
            else:
                changed = [gradient, *moments, name]
                net.MomentumSGDUpdate([gradient, *moments, _RATE, name], changed, momentum=SGD_MOMENTUM)
        net.Iter(_STEPS, _STEPS)
        self._update = self._create(net.Proto())

    def _load_files(self) -> None:
        source = self._options.source
        assert source.weights
        net = _read_net(source.target)
        initial = _read_net(source.weights)
        filled = {name for op in initial.op for name in op.output}
        made = set(filled)
        unset = []
        for op in net.op:
            unset += [name for name in op.input if name not in made]
            made.update(op.input, op.output)
        weights = {name for op in net.op if op.type.startswith(_WITH_WEIGHTS) for name in op.input[1:]}
        lacking = [name for name in unset if name in weights]
        if lacking:
            raise UsageError(
                f"{source.weights} has no value for the weight {lacking[0]} of {source.name}. "
                "Check that the two files belong together."
            )
        if len(unset) > 1:
            raise UsageError(
                f"{source.weights} has no value for {len(unset)} blobs of {source.name}, such as {unset[0]} and "
                f"{unset[-1]}. dlio gives a model one input. Check that the two files belong together."
            )
        # Caffe2's own exporter gives the input a dummy value among the weights.
        self._input = one_input(source, unset or net.op[0].input[:1])
        self.input_shape = sample_shape(source, None, self._options.keys.input_shape)
        workspace.RunNetOnce(self._placed(initial))
        self._trainable = sorted(filled - {self._input})
        self.parameters = sum(np.size(values) for values in self.weights())
        workspace.CreateBlob(self._input)
        net.name = "inference"
        self._inference = self._create(net)
        self._outputs = list(net.external_output or net.op[-1].output[:1])

    def _feed(self, batch: HostBatch) -> None:
        if batch is self._held:  # synthetic input stays on the device
            return
        self._put(self._input, batch.inputs)
        if batch.targets is not None:
            self._put(_TARGETS, batch.targets.astype(np.int32) if batch.targets.dtype == np.int64 else batch.targets)
        self._held = batch if self._graph else None  # a user's net may overwrite its input

    def infer(self, staged: HostBatch) -> None:
        self._feed(staged)
        workspace.RunNet(self._inference)  # this waits for the device

    def outputs(self, inputs: Floats) -> list[Floats]:
        self.infer(HostBatch(inputs, None))
        return [workspace.FetchBlob(name).astype(np.float32) for name in self._outputs]

    def rehearse(self, staged: HostBatch) -> None:
        self._feed(staged)
        workspace.RunNet(self._backward)

    def train(self, staged: HostBatch, weight: float = 1) -> float:
        self.rehearse(staged)
        if self._cluster.size > 1:
            for name, mean in zip(self._gradients, self._averaged(workspace.FetchBlobs(self._gradients), weight)):
                self._put(name, mean)
        workspace.RunNet(self._update)
        return float(workspace.FetchBlob(_LOSS))

    def weights(self) -> Iterator[NDArray[Any]]:
        return map(workspace.FetchBlob, self._trainable)
