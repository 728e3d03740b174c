"""Training and inference in TensorFlow."""

from __future__ import annotations

import logging
import math
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from dlio.compute.executor import (
    BFLOAT16_FROM,
    MIDDLE_BYTE,
    Floats,
    Mark,
    Trainer,
    as_inputs,
    main_output,
    padded,
    probe_batch,
)
from dlio.compute.objective import LEAST_PROBABILITY, SGD_MOMENTUM, Objective
from dlio.compute.rendezvous import listening
from dlio.errors import UsageError
from dlio.extras import need
from dlio.models import in_keras
from dlio.models.graph import size_of
from dlio.models.loading import for_tensorflow
from dlio.units import plural

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from dlio._native.columns import Bytes
    from dlio.compute.options import ExecutorOptions

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
tf = need("tensorflow", "framework=tensorflow")


def _too_late(what: str) -> UsageError:
    return UsageError(
        f"TensorFlow can {what} only as it starts, and it has already run in this process. Start a new process."
    )


def _set_threads(options: ExecutorOptions) -> bool:
    """Set TensorFlow's count of threads, and return whether that was still possible."""
    try:
        if options.threads:
            tf.config.threading.set_intra_op_parallelism_threads(options.threads)
    except RuntimeError:
        if options.keys.threads or options.cluster.size > 1:
            raise _too_late("take model.threads, or a share of the cores,") from None
        logging.getLogger("dlio").warning(
            "TensorFlow has already run in this process, so it keeps its threads, though only %s may be used. "
            "Start a new process for it to fit them.",
            plural(options.threads or 0, "core"),
        )
        return False
    return True


def _select_device(options: ExecutorOptions) -> tuple[str, str | None]:
    """Restrict TensorFlow to this rank's device. Return TensorFlow's name for it, and the GPU's model."""
    gpus = tf.config.list_physical_devices("GPU")
    number = int(options.device.partition(":")[2] or 0)
    if options.device != "cpu" and number >= len(gpus):
        remedy = "Check the driver and CUDA_VISIBLE_DEVICES" if tf.test.is_built_with_cuda() else "Install a CUDA build"
        raise UsageError(
            f"there is no {options.device}: TensorFlow {tf.__version__} sees {plural(len(gpus), 'GPU')}. {remedy}."
        )
    visible = [] if options.device == "cpu" else [gpus[number]]
    try:
        tf.config.set_visible_devices(visible, "GPU")  # otherwise TensorFlow takes the memory of every GPU
    except RuntimeError:
        raise _too_late("choose its GPU") from None
    if not visible:
        return "/CPU:0", None
    details = tf.config.experimental.get_device_details(visible[0])
    # Older GPUs would compute in float32, and cast around each operation.
    if options.keys.precision == "bfloat16" and details.get("compute_capability", BFLOAT16_FROM) < BFLOAT16_FROM:
        raise UsageError(f"{details.get('device_name', options.device)} has no bfloat16. Set model.precision=float16.")
    return "/GPU:0", details.get("device_name")


def _strategy(options: ExecutorOptions) -> Any:
    cluster = options.cluster
    if not options.trains or cluster.size == 1:
        return tf.distribute.get_strategy()
    listener, address, port = listening(cluster)
    with listener:  # hold the port until every rank has chosen one
        workers = tf.train.ClusterSpec({"worker": cluster.gather(f"{address}:{port}")})
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        workers, task_type="worker", task_id=cluster.rank, num_accelerators={"GPU": int(options.device != "cpu")}
    )
    try:
        return tf.distribute.MultiWorkerMirroredStrategy(resolver)
    except RuntimeError:
        raise _too_late("join other ranks") from None
    finally:
        # TensorFlow treats SIGTERM as a preemption notice and carries on, so put our handler back. That is only
        # possible on the main thread.
        with suppress(ValueError, TypeError):
            signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM))


def synchronize(device: str) -> None:
    """Wait for the work that is queued on one of this process's devices.

    TensorFlow's `sync_devices` visits every logical device. With several ranks those include the other ranks', on
    which this process cannot run an operation.
    """
    with tf.device(device):
        tf.raw_ops.SyncDevice()


def _traced(function: Callable[..., Any], *signature: Any) -> Callable[..., Any]:
    """Trace a function at its first call, for batches of any size. Later calls skip tf.function's dispatch."""
    graph = lru_cache(maxsize=None)(lambda: tf.function(function).get_concrete_function(*signature))
    return lambda *tensors: graph()(*tensors)


def _tensors(output: Any) -> list[Any]:
    """Return the tensors in a network's output. tf.nest is not used, because it sorts a dict by its keys."""
    if tf.is_tensor(output):
        return [output]
    parts = output.values() if hasattr(output, "values") else output if isinstance(output, (list, tuple)) else ()
    return [tensor for part in parts for tensor in _tensors(part)]


def _main_output(output: Any) -> Any:
    return main_output([tensor for tensor in _tensors(output) if tensor.dtype.is_floating])


class TensorFlow(Trainer):
    """Trains or infers with a Keras model, or infers with a saved model."""

    has_profiler = True

    def __init__(self, options: ExecutorOptions) -> None:
        self._options = options
        self._undo = ExitStack()
        self.version = tf.__version__
        self.took_threads = _set_threads(options)
        self._device, self.device_name = _select_device(options)
        self._strategy = _strategy(options)
        self._objective: Objective | None = None
        with self._strategy.scope():
            self._load()
            if options.trains:
                self._prepare_training()
        inputs = tf.TensorSpec((self.fixed_batch, *self.input_shape), self._input_type)
        self._forward = _traced(self._call, inputs)
        self._to_gpu = _traced(self._copy_to_device, tf.TensorSpec((None, None), tf.uint8))
        if self._objective:
            kind = tf.float32 if self._objective.loss == "regression" else tf.int64
            signature = [inputs, tf.TensorSpec((None, *self._objective.shape), kind), tf.TensorSpec(())]
            self._step: Any = _traced(self._distributed_step, *signature)
        self._native_shape = self.input_shape
        self._unit_weight = tf.constant(1.0)
        self.input_shape = self._graph.input_shape if self._graph else self.input_shape
        tensor_cores = tf.config.experimental.enable_tensor_float_32_execution
        self._undo.callback(tensor_cores, tf.config.experimental.tensor_float_32_execution_enabled())
        tensor_cores(options.keys.tensor_cores)

    def _load(self) -> None:
        options = self._options
        policies = tf.keras.mixed_precision
        precision = options.keys.precision
        before = policies.global_policy()
        # Training keeps float32 weights and casts as it goes. Inference holds the weights in the precision.
        policies.set_global_policy(f"mixed_{precision}" if options.trains and precision != "float32" else precision)
        try:
            loaded = for_tensorflow(options.source, options.seed, options.keys.input_shape)
        finally:
            policies.set_global_policy(before)
        self._network = loaded.network
        self._graph = loaded.graph
        self._stored = options.source.kind == "saved_model"
        self.input_shape = loaded.input_shape
        self.fixed_batch = loaded.fixed_batch
        if self._stored:
            loaded.check_stored(options.source, precision)
            self._input_type = loaded.dtype
            self._weights = self._network.variables
        else:
            if "float" not in loaded.dtype:  # Keras would cast our floats to integers, which leaves almost only zeros
                loaded.check_floats(options.source)
            computed_in = {layer.compute_dtype for layer in self._network.layers if layer.weights}
            if computed_in and precision not in computed_in:
                stored = min(computed_in)
                raise UsageError(f"{options.source.name} computes in {stored}. Set model.precision={stored}.")
            self._input_type = "float32"
            self._weights = self._network.trainable_variables
        self.parameters = sum(size_of(value.shape) for value in self._weights)

    def _prepare_training(self) -> None:
        keys = self._options.keys
        optimizers = tf.keras.optimizers
        if not self._weights:
            raise UsageError(f"{self._options.source.name} has no weights to train. Set train.phase=inference.")
        if self._graph:
            self._objective = Objective.of(self._graph, tuple(self._network.outputs[0].shape[1:]), classes_last=True)
        else:
            inputs = probe_batch(self._options, self.input_shape, self.fixed_batch)
            output = _main_output(self._network(inputs, training=False))
            output = None if output is None else tf.cast(output, tf.float32).numpy()
            self._objective = Objective.from_output(self._options.source.name, output, len(inputs), classes_last=True)
        rate = keys.learning_rate
        self._optimizer = (
            optimizers.Adam(rate) if keys.optimizer == "adam" else optimizers.SGD(rate, momentum=SGD_MOMENTUM)
        )
        if keys.precision == "float16":
            if not hasattr(optimizers, "LossScaleOptimizer"):
                raise UsageError("training in float16 needs Keras 3. Set model.precision=bfloat16.")
            self._optimizer = optimizers.LossScaleOptimizer(self._optimizer)
        self._optimizer.build(self._weights)

    def _call(self, inputs: Any) -> Any:
        return tf.nest.flatten(self._network(inputs) if self._stored else self._network(inputs, training=False))

    def _loss(self, output: Any, targets: Any) -> Any:
        assert self._objective
        output = tf.cast(_main_output(output), tf.float32)
        if self._objective.probabilities:
            output = tf.math.log(output + LEAST_PROBABILITY)
        if self._objective.loss == "classes":
            return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(targets, output))
        if self._objective.loss == "regression":
            return tf.reduce_mean(tf.square(output - targets))
        (labels,) = self._objective.shape
        count = tf.shape(output)[:1]
        sparse = tf.sparse.from_dense(tf.cast(targets, tf.int32))
        frames = tf.fill(count, output.shape[1])
        return tf.reduce_mean(tf.nn.ctc_loss(sparse, output, None, frames, False, blank_index=0)) / labels

    def _replica_step(self, inputs: Any, targets: Any, weight: Any) -> Any:
        with tf.GradientTape() as tape:
            loss = self._loss(self._network(inputs, training=True), targets)
            for penalty in self._network.losses:  # add the regularisers, as keras.Model.fit does
                loss += tf.cast(tf.reduce_sum(penalty), tf.float32)
            # Divide by the count of ranks, because their gradients are summed.
            scaled = loss * weight / self._options.cluster.size
            if self._options.keys.precision == "float16":
                scaled = self._optimizer.scale_loss(scaled)
        pairs = zip(tape.gradient(scaled, self._weights), self._weights)
        # Weights that feed only other outputs have no gradient.
        gradients, weights = zip(*(pair for pair in pairs if pair[0] is not None))
        if self._options.keys.precision == "float16" and self._options.cluster.size > 1:
            gradients = self._share_overflow(gradients)
        self._optimizer.apply_gradients(zip(gradients, weights))
        return loss

    def _share_overflow(self, gradients: tuple[Any, ...]) -> tuple[Any, ...]:
        """Make the gradients overflow on every rank if they do on any.

        Keras skips the reduction on a rank whose gradients overflow, and the other ranks would then wait for ever.
        """
        overflow = tf.where(self._optimizer.check_finite(gradients), 0.0, math.nan)
        any_overflow = tf.distribute.get_replica_context().all_reduce("SUM", overflow)
        return (*gradients[:-1], tf.convert_to_tensor(gradients[-1]) + any_overflow)

    def _distributed_step(self, *arguments: Any) -> Any:
        return self._strategy.experimental_local_results(self._strategy.run(self._replica_step, arguments))[0]

    def _copy_to_device(self, data: Any) -> Any:
        # TensorFlow pins the output of a CPU operation that feeds a GPU, so copy on the CPU first.
        if self._options.pins:
            with tf.device("/CPU:0"):
                data = tf.raw_ops.DeepCopy(x=data)
        with tf.device(self._device):
            inputs = (tf.cast(data, self._input_type) - MIDDLE_BYTE) / MIDDLE_BYTE
            return tf.reshape(inputs, (-1, *self._native_shape))

    def stage(self, data: Bytes) -> tuple[Any, Any]:
        data = padded(data, self.fixed_batch)
        if self._options.device == "cpu":
            inputs = tf.cast(as_inputs(data).reshape(-1, *self._native_shape), self._input_type)
        else:
            inputs = self._to_gpu(data)
        with tf.device(self._device):
            return inputs, tf.identity(self._objective.targets(data)) if self._objective else None

    def infer(self, staged: tuple[Any, Any]) -> None:
        self._forward(staged[0])
        self._wait()

    def _wait(self) -> None:
        if self._options.device != "cpu":
            synchronize(self._device)

    def train(self, staged: tuple[Any, Any], weight: float = 1) -> float:
        loss = self._step(*staged, self._unit_weight if weight == 1 else tf.constant(weight, tf.float32))
        self._wait()
        return float(loss)

    def rehearse(self, staged: tuple[Any, Any]) -> None:
        with tf.device(self._device), tf.GradientTape() as tape:
            loss = self._loss(self._network(staged[0], training=False), staged[1])
        tape.gradient(loss, self._weights)
        self._wait()

    def outputs(self, inputs: Floats) -> list[Floats]:
        graph = self._graph
        native = tf.cast(in_keras.to_native(graph, inputs) if graph else inputs, self._input_type)
        outputs = [tf.cast(output, tf.float32).numpy() for output in self._forward(native)]
        return [in_keras.from_native(graph, output) for output in outputs] if graph else outputs

    def weights(self) -> Iterator[NDArray[Any]]:
        return (value.numpy() for value in self._weights)

    @contextmanager
    def profiled(self, folder: str) -> Iterator[Mark]:
        profiler = tf.profiler.experimental
        with profiler.Profile(f"{folder}/rank{self._options.cluster.rank}"):  # it names its file only by the host
            yield lambda number: profiler.Trace("train", step_num=number, _r=1)

    def close(self) -> None:
        self._undo.close()
