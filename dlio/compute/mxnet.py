"""Training and inference in MXNet."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from queue import Queue
from time import perf_counter
from typing import TYPE_CHECKING, Any

from dlio.compute.executor import Floats, Runtime
from dlio.compute.graph_trainer import GraphTrainer, HostBatch
from dlio.compute.objective import SGD_MOMENTUM
from dlio.errors import UsageError
from dlio.extras import need
from dlio.models import in_mxnet
from dlio.models.loading import one_input, sample_shape

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from dlio.compute.options import ExecutorOptions

mx = need("mxnet", "framework=mxnet")

_TARGETS = "targets"
_NOTABLE_FEATURES = ("CUDA", "CUDNN", "MKLDNN", "BLAS_MKL", "BLAS_OPEN")


class MxNet(GraphTrainer, Runtime):
    """Runs a symbol. It is bound once for each size of batch, and all bindings share the weights."""

    def __init__(self, options: ExecutorOptions) -> None:
        super().__init__(options)
        self.version = mx.__version__
        features = [feature.name for feature in mx.runtime.feature_list() if feature.enabled]
        self.build = f"MXNet {self.version} with {', '.join(name for name in _NOTABLE_FEATURES if name in features)}"
        if self._gpu is not None:
            self._check_gpu(has_cuda="CUDA" in features, gpus=mx.context.num_gpus())
        self._context = mx.cpu() if self._gpu is None else mx.gpu(self._gpu)
        mx.random.seed(self._dropout_seed)
        self._input = in_mxnet.INPUT
        if self._graph:
            self._symbol, arrays = in_mxnet.build(self._graph, options.seed)
        else:
            self._symbol, arrays = self._from_gluon() if options.source.kind == "gluon" else self._from_files()
        self._values = {name: mx.nd.array(array, self._context, "float32") for name, array in arrays.items()}
        self._trainable = [name for name in self._symbol.list_arguments() if name in self._values]
        self.parameters = sum(int(self._values[name].size) for name in self._trainable)
        self._bindings: dict[tuple[int, int | str], Any] = {}
        self._held: dict[tuple[int, int | str], HostBatch] = {}  # the batch that each binding's inputs hold
        if options.trains:
            self._prepare_training()
        self._requests = _Requests(options.keys.requests) if options.keys.requests else None

    def _from_files(self) -> tuple[Any, dict[str, Any]]:
        source = self._options.source
        with open(source.target, encoding="utf-8-sig") as file:
            text = file.read()
        if '"arg_nodes"' not in text:
            raise UsageError(f"{source.name} is not an MXNet symbol, as Symbol.save and HybridBlock.export write it.")
        symbol = mx.sym.load_json(text)
        try:
            stored = mx.nd.load(source.weights)
        except mx.MXNetError:
            raise UsageError(f"{source.weights} is not a whole file of MXNet's parameters.") from None
        names = stored if isinstance(stored, dict) else ()
        arrays = {name[4:] if name.startswith(("arg:", "aux:")) else name: stored[name] for name in names}
        # An output layer from training takes a label, which inference does not read.
        unset = [name for name in symbol.list_inputs() if name not in arrays and not name.endswith("label")]
        if len(unset) > 1:
            raise UsageError(
                f"{source.weights} has no value for {len(unset)} variables of {source.name}, such as {unset[0]} and "
                f"{unset[-1]}. dlio gives a model one input. Check that the two files belong together."
            )
        self._input = one_input(source, unset)
        self.input_shape = sample_shape(source, None, self._options.keys.input_shape)
        return symbol, arrays

    def _from_gluon(self) -> tuple[Any, dict[str, Any]]:
        name = self._options.source.target.lower()
        self.input_shape = self._options.keys.input_shape or ((3, 299, 299) if name == "inceptionv3" else (3, 224, 224))
        network = mx.gluon.model_zoo.vision.get_model(name)
        network.initialize(mx.init.Xavier())
        network(mx.nd.zeros((1, *self.input_shape)))  # the first call makes the weights
        arrays = {name: parameter.data() for name, parameter in network.collect_params().items()}
        return network(mx.sym.var(self._input)), arrays

    def _prepare_training(self) -> None:
        keys = self._options.keys
        # MXNet fuses the operators of an inference, and those keep a copy of the weights. An evaluation would never
        # see the training's.
        os.environ["MXNET_SUBGRAPH_BACKEND"] = "NONE"
        self._gradients = {name: mx.nd.zeros_like(self._values[name]) for name in self._trainable}
        if keys.optimizer == "adam":
            optimizer = mx.optimizer.Adam(learning_rate=keys.learning_rate)
        else:
            optimizer = mx.optimizer.SGD(learning_rate=keys.learning_rate, momentum=SGD_MOMENTUM)
        self._update = mx.optimizer.get_updater(optimizer)
        self._bound(self._options.batch_size, "training")

    def _loss(self) -> Any:
        assert self._objective
        sym = mx.sym
        targets = sym.var(_TARGETS)
        if self._objective.loss == "classes":
            losses = -sym.pick(sym.log_softmax(self._symbol, axis=1), targets, axis=1)
        elif self._objective.loss == "regression":
            losses = sym.square(self._symbol - targets)
        else:
            losses = sym.CTCLoss(sym.swapaxes(self._symbol, 0, 1), targets) / self._objective.shape[0]
        return sym.MakeLoss(sym.mean(losses))

    def _bound(self, samples: int, use: int | str = 0) -> Any:
        """Return the executor for batches of a size. `use` is "training", or the number of a request."""
        if (samples, use) not in self._bindings:
            shapes = {self._input: (samples, *self.input_shape)}
            symbol = self._symbol
            options: dict[str, Any] = {"grad_req": "null"}
            if use == "training":
                assert self._objective
                shapes[_TARGETS] = (samples, *self._objective.shape)
                symbol = self._loss()
                options = {"args_grad": self._gradients}
            arguments = {
                name: self._values[name] if name in self._values else mx.nd.zeros(shape, self._context)
                for name, shape in zip(symbol.list_arguments(), symbol.infer_shape(**shapes)[0])
            }
            # An epoch's short last batch uses the memory of the full ones.
            options["shared_exec"] = self._bindings.get((self._options.batch_size, use))
            statistics = {name: self._values[name] for name in symbol.list_auxiliary_states()}
            self._bindings[samples, use] = symbol.bind(self._context, arguments, aux_states=statistics, **options)
        return self._bindings[samples, use]

    def prepare(self, batch: int) -> None:
        for request in range(self._options.keys.requests or 1):
            self._bound(batch, request)

    def _fed(self, batch: HostBatch, use: int | str) -> Any:
        """Return the executor that holds a batch. The step copies it, since only one thread may queue MXNet's work."""
        samples = len(batch.inputs)
        executor = self._bound(samples, use)
        if self._held.get((samples, use)) is not batch:  # synthetic input stays on the device
            executor.arg_dict[self._input][:] = batch.inputs
            if use == "training":
                executor.arg_dict[_TARGETS][:] = batch.targets
            self._held[samples, use] = batch
        return executor

    def _forward(self, batch: HostBatch, request: int = 0) -> Any:
        """Queue an inference, and return its outputs."""
        return self._fed(batch, request).forward(is_train=False)

    def infer(self, staged: HostBatch) -> None:
        _wait_for(self._forward(staged))

    def submit(self, staged: HostBatch, done: Callable[[float], None]) -> None:
        assert self._requests
        self._requests.submit(lambda request: self._forward(staged, request), done)

    def drain(self) -> None:
        if self._requests:
            self._requests.drain()

    def _backward(self, staged: HostBatch) -> Any:
        """Queue the forward and the backward pass, and return the loss."""
        executor = self._fed(staged, "training")
        (loss,) = executor.forward(is_train=True)
        executor.backward()
        return loss

    def train(self, staged: HostBatch, weight: float = 1) -> float:
        loss = self._backward(staged)
        gradients = list(self._gradients.values())
        if self._cluster.size > 1:
            for gradient, mean in zip(gradients, self._averaged([one.asnumpy() for one in gradients], weight)):
                gradient[:] = mean
        self._update(list(range(len(gradients))), gradients, [self._values[name] for name in self._trainable])
        mx.nd.waitall()
        return float(loss.asscalar())

    def rehearse(self, staged: HostBatch) -> None:
        self._backward(staged)
        mx.nd.waitall()

    def outputs(self, inputs: Floats) -> list[Floats]:
        return [output.asnumpy() for output in self._forward(HostBatch(inputs, None))]

    def weights(self) -> Iterator[NDArray[Any]]:
        return (self._values[name].asnumpy() for name in self._trainable)


def _wait_for(outputs: list[Any]) -> None:
    for output in outputs:
        output.wait_to_read()


class _Requests:
    """Inferences in MXNet's own queue, which only the step's thread adds to.

    Another thread waits for their outputs. The step's thread may be waiting for data when one ends, and would add that
    wait to its latency.
    """

    def __init__(self, count: int) -> None:
        self._free = deque(range(count))
        self._count = count
        self._started: Queue[tuple[int, float, Any, Callable[[float], None]]] = Queue()
        self._ended: Queue[tuple[int, Exception | None]] = Queue()
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        while True:
            request, start, outputs, done = self._started.get()
            try:
                _wait_for(outputs)
            except Exception as error:
                self._ended.put((request, error))
            else:
                done(perf_counter() - start)
                self._ended.put((request, None))

    def _wait_until(self, free: int) -> None:
        while len(self._free) < free:
            request, error = self._ended.get()
            self._free.append(request)
            if error:
                raise error

    def submit(self, forward: Callable[[int], Any], done: Callable[[float], None]) -> None:
        self._wait_until(1)
        start = perf_counter()
        outputs = forward(self._free[0])
        self._started.put((self._free.popleft(), start, outputs, done))

    def drain(self) -> None:
        self._wait_until(self._count)
