"""Training and inference in Caffe."""

from __future__ import annotations

import ctypes
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from dlio.compute.executor import Floats
from dlio.compute.graph_trainer import GraphTrainer, HostBatch
from dlio.compute.objective import SGD_MOMENTUM
from dlio.errors import UsageError, gist
from dlio.extras import need
from dlio.models import in_caffe
from dlio.models.loading import one_input

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from dlio.compute.options import ExecutorOptions

caffe = need("caffe", "framework=caffe")
proto = need("caffe.proto.caffe_pb2", "framework=caffe")
text_format = need("google.protobuf.text_format", "framework=caffe")

_FORKS = {"default_forward_type": "NVIDIA", "engine": "Intel"}  # each has added that field to a network


def _loaded(load: Callable[[str], Any], message: Any) -> Any:
    """Give a message to one of Caffe's constructors, which take only paths."""
    with tempfile.TemporaryFile("w", encoding="utf-8") as file:
        file.write(text_format.MessageToString(message))
        file.flush()
        return load(f"/proc/self/fd/{file.fileno()}")


def _for_inference(definition: Any) -> Any:
    return _loaded(lambda path: caffe.Net(path, caffe.TEST), definition)


class _FedNet:
    """A net, and the batch that its input blobs hold."""

    def __init__(self, net: Any, inputs: tuple[str, ...], *, keeps_inputs: bool) -> None:
        self.net = net
        self._blobs = [net.blobs[name] for name in inputs]
        self._keeps_inputs = keeps_inputs  # whether no layer overwrites them
        self._held: HostBatch | None = None

    def reshape(self, *shapes: tuple[int, ...]) -> None:
        if tuple(self._blobs[0].shape) != shapes[0]:
            for blob, shape in zip(self._blobs, shapes):
                blob.reshape(*shape)
            self.net.reshape()
            self._held = None

    def feed(self, batch: HostBatch) -> None:
        if batch is self._held:  # synthetic input stays on the device
            return
        arrays = [array for array in batch if array is not None]
        self.reshape(*(array.shape for array in arrays))
        for blob, array in zip(self._blobs, arrays):
            blob.data[...] = array
        self._held = batch if self._keeps_inputs else None


class Caffe(GraphTrainer):
    """Trains with one of Caffe's solvers, and infers with a second net that shares its weights."""

    def __init__(self, options: ExecutorOptions) -> None:
        super().__init__(options)
        self.version = caffe.__version__
        fields = proto.NetParameter.DESCRIPTOR.fields_by_name
        fork = next((fork for field, fork in _FORKS.items() if field in fields), "BVLC")
        # A build for the CPU has the same functions, and aborts in them.
        runtime = re.search(r"/.*libcudart.*", Path("/proc/self/maps").read_text(errors="replace"))
        has_cuda = runtime is not None
        self.build = f"{fork} Caffe {self.version}{' with CUDA' if has_cuda else ''}"
        self._check_gpu(has_cuda=has_cuda)
        self._cuda: ctypes.CDLL | None = None
        if runtime and self._gpu is not None:
            self._cuda = ctypes.CDLL(runtime[0])
            caffe.set_device(self._gpu)
            caffe.set_mode_gpu()
        self._inference: _FedNet | None = None
        if self._graph:
            self._load_graph()
        else:
            self._load_files()

    def _load_graph(self) -> None:
        assert self._graph
        options = self._options
        definition = in_caffe.Definition(self._graph, options.seed, options.batch_size)
        self._inference_definition = definition.net
        if self._objective:
            net = self._prepare_training(definition.with_loss(self._objective.shape))
        else:
            net = _for_inference(definition.net)
            self._inference = _FedNet(net, (in_caffe.INPUT,), keeps_inputs=True)
        for name, arrays in definition.blobs.items():
            for blob, array in zip(net.params[name], arrays):
                blob.data[...] = array
        self._weights = [blob for name, blobs in net.params.items() if name not in definition.frozen for blob in blobs]
        self.parameters = sum(blob.count for blob in self._weights)

    def _prepare_training(self, definition: Any) -> Any:
        keys = self._options.keys
        solver = proto.SolverParameter(
            train_net_param=definition,
            type="Adam" if keys.optimizer == "adam" else "SGD",
            base_lr=keys.learning_rate,
            lr_policy="fixed",
            momentum=SGD_MOMENTUM,  # which is Adam's usual first one too
            random_seed=self._dropout_seed,
            solver_mode="CPU" if self._gpu is None else "GPU",
        )
        self._solver = _loaded(caffe.get_solver, solver)
        if self._cluster.size > 1:
            self._solver.add_callback(lambda: None, self._reduce)  # Caffe calls the second before each update
        self._training = _FedNet(self._solver.net, (in_caffe.INPUT, in_caffe.TARGETS), keeps_inputs=True)
        self._loss_weight = definition.layer[-1].loss_weight[0]
        self._gradient_weight = 1.0
        return self._training.net

    def _read_definition(self) -> Any:
        """Parse and check a user's file here, since Caffe aborts on whatever it does not like."""
        source = self._options.source
        try:
            definition = text_format.Merge(Path(source.target).read_text("utf-8-sig"), proto.NetParameter())
        except (text_format.ParseError, UnicodeDecodeError) as error:
            raise UsageError(f"{source.name} is not a network that {self.build} can read: {gist(error)}.") from None
        kinds = {layer.type for layer in definition.layer}
        lacking = sorted(kinds.difference(caffe.layer_type_list()))
        if lacking:
            raise UsageError(f"{self.build} has no layer {', '.join(lacking)}, which {source.name} needs.")
        if not definition.input and "Input" not in kinds:
            raise UsageError(f"{source.name} has no Input layer, so dlio cannot feed it. Name the file for deployment.")
        return definition

    def _load_files(self) -> None:
        source = self._options.source
        net = _for_inference(self._read_definition())
        name = one_input(source, net.inputs)
        self.input_shape = self._options.keys.input_shape or tuple(net.blobs[name].shape)[1:]
        self._weights = [blob for blobs in net.params.values() for blob in blobs]
        self.parameters = sum(blob.count for blob in self._weights)
        # Caffe passes over a layer that the weights' file does not name. Such a layer keeps these values.
        for blob in self._weights:
            blob.data[...] = np.nan
        net.copy_from(source.weights)
        unset = [layer for layer, blobs in net.params.items() if any(np.isnan(blob.data).all() for blob in blobs)]
        if unset:
            raise UsageError(
                f"{source.weights} has no weights for the layer {unset[0]} of {source.name}. "
                "Check that the two files belong together."
            )
        self._inference = _FedNet(net, (name,), keeps_inputs=False)

    def _inference_net(self) -> _FedNet:
        if not self._inference:  # this is an evaluation during training
            net = _for_inference(self._inference_definition)
            net.share_with(self._training.net)
            self._inference = _FedNet(net, (in_caffe.INPUT,), keeps_inputs=True)
        return self._inference

    def prepare(self, batch: int) -> None:
        self._inference_net().reshape((batch, *self.input_shape))

    def _forward(self, batch: HostBatch) -> list[Floats]:
        """Return the outputs. Reading them waits for a GPU."""
        fed = self._inference_net()
        fed.feed(batch)
        outputs = fed.net.forward()
        return [outputs[name] for name in fed.net.outputs]

    def infer(self, staged: HostBatch) -> None:
        self._forward(staged)

    def outputs(self, inputs: Floats) -> list[Floats]:
        return self._forward(HostBatch(inputs, None))

    def _reduce(self) -> None:
        gradients = [blob.diff for blob in self._weights]
        for gradient, mean in zip(gradients, self._averaged(gradients, self._gradient_weight)):
            gradient[...] = mean

    def _wait_for_gpu(self) -> None:
        """The loss is on the host after the forward pass, so reading it does not wait for the rest of a step."""
        status = self._cuda.cudaDeviceSynchronize() if self._cuda else 0
        if status:
            raise RuntimeError(f"cudaDeviceSynchronize reports error {status}")

    def _loss(self) -> float:
        return float(self._training.net.blobs[in_caffe.LOSS].data * self._loss_weight)

    def train(self, staged: HostBatch, weight: float = 1) -> float:
        self._training.feed(staged)
        self._gradient_weight = weight
        self._solver.step(1)
        self._wait_for_gpu()
        return self._loss()

    def rehearse(self, staged: HostBatch) -> None:
        self._training.feed(staged)
        self._training.net.forward()
        self._training.net.backward()  # the solver clears these gradients before its next step
        self._wait_for_gpu()

    def weights(self) -> Iterator[NDArray[Any]]:
        return (blob.data for blob in self._weights)
