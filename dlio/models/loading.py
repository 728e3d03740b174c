"""Loads a model into PyTorch or TensorFlow."""

from __future__ import annotations

import importlib
import inspect
import os
import random
import sys
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dlio.errors import UsageError, gist
from dlio.extras import need
from dlio.models.graph import Graph

if TYPE_CHECKING:
    from dlio.models.sources import ModelSource

_TORCHVISION_SHAPES = {"inception_v3": (3, 299, 299)}


class FrameworkModel(NamedTuple):
    """A network that has been loaded into a framework, and the input that it takes."""

    network: Any  # a torch.nn.Module; a keras.Model; or a saved model's function of one tensor
    input_shape: tuple[int, ...]  # one sample's, in the network's own layout
    graph: Graph | None = None  # only a built-in network has one
    fixed_batch: int | None = None
    dtype: str = "float32"  # of the input

    def check_floats(self, source: ModelSource) -> None:
        if self.dtype not in ("float32", "float16", "bfloat16"):
            raise UsageError(
                f"{source.name} takes {self.dtype}, and dlio gives a model floats. Wrap it in one that casts."
            )

    def check_stored(self, source: ModelSource, precision: str) -> None:
        """Refuse a precision that a stored graph was not made in."""
        self.check_floats(source)
        if precision != self.dtype:
            raise UsageError(f"{source.name} is stored in {self.dtype}. Set model.precision={self.dtype}.")


def _function(source: ModelSource) -> Any:
    module, _, name = source.target.partition(":")
    try:
        function = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        hint = " Leave out the .py." if module.endswith(".py") else ""
        raise UsageError(f"model.name is {source.name}, which does not load: {gist(error)}.{hint}") from error
    if not inspect.isclass(function) and (hasattr(function, "forward") or hasattr(function, "layers")):
        raise UsageError(f"{source.name} is a network. Name a function that returns it.")
    return function


def _call(source: ModelSource, seed: Callable[[], object]) -> Any:
    """Call the user's `package.module:function`, and return the network that it builds."""
    folder = os.getcwd()
    sys.path.append(folder)  # the function may import modules from the current folder too
    try:
        function = _function(source)
        seed()  # seed again, because importing the module may have drawn random numbers
        return function()
    except SystemExit:
        raise UsageError(
            f"{source.name} exits as it loads. If it reads the command line, do that under `if __name__ == '__main__'`."
        ) from None
    finally:
        sys.path.remove(folder)


def sample_shape(source: ModelSource, batch_shape: Any, stated: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape of one sample: the model's own if that is complete, and else the user's `stated` one.

    `batch_shape` is the model's input shape, with None for a free axis. It is None if the model gives no shape.
    """
    if batch_shape is not None and all(isinstance(size, int) for size in batch_shape[1:]):
        return tuple(batch_shape[1:])
    if not stated:
        raise UsageError(f"{source.name} does not say how large a sample is. Set model.input_shape, as in [3,224,224].")
    return stated


def one_input(source: ModelSource, inputs: list[Any]) -> Any:
    if len(inputs) != 1:
        raise UsageError(
            f"{source.name} takes {len(inputs)} inputs, and dlio gives a model one. Wrap it in a model of one."
        )
    return inputs[0]


def _fixed_batch(shape: Any) -> int | None:
    return shape[0] if shape and isinstance(shape[0], int) else None


def _exported(source: ModelSource, stated: tuple[int, ...], device: Any) -> FrameworkModel:
    if not zipfile.is_zipfile(source.target):  # checked here because PyTorch would log a traceback
        raise UsageError(f"{source.name} is not a whole exported program. Write it again with torch.export.save.")
    program = need("torch", source.name).export.load(source.target)
    # Module.to would miss the graph's constants, and the device of the tensors that it makes.
    program = importlib.import_module("torch.export.passes").move_to_device_pass(program, device)
    names = program.graph_signature.user_inputs
    example = one_input(source, [node.meta["val"] for node in program.graph.nodes if node.name in names])
    shape = tuple(example.shape)
    dtype = str(example.dtype).rpartition(".")[2]
    return FrameworkModel(program.module(), sample_shape(source, shape, stated), None, _fixed_batch(shape), dtype)


def _torchscript(source: ModelSource) -> Any:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # PyTorch warns that the format is deprecated
            return need("torch", source.name).jit.load(source.target, "cpu")
    except RuntimeError:
        raise UsageError(
            f"{source.name} is not TorchScript. Weights alone are not a model: save it with torch.export as a .pt2 "
            "file, or set model.name to a package.module:function that builds it."
        ) from None


def _module(torch: Any, source: ModelSource, seed: int, stated: tuple[int, ...]) -> FrameworkModel:
    reseed = partial(torch.default_generator.manual_seed, seed)
    network = _torchscript(source) if source.kind == "torchscript" else _call(source, reseed)
    if not isinstance(network, torch.nn.Module):
        raise UsageError(
            f"{source.name} returned a {type(network).__name__}, and not a torch.nn.Module. "
            "For a Keras model, set framework=tensorflow."
        )
    shape = sample_shape(source, None, stated or tuple(getattr(network, "input_shape", ())))
    if any(map(torch.nn.parameter.is_lazy, network.state_dict(keep_vars=True).values())):
        with torch.no_grad():  # a lazy layer makes its weights at its first call
            network.cpu().eval()(torch.zeros((2, *shape)))
    return FrameworkModel(network, shape)


def for_torch(source: ModelSource, seed: int, stated_shape: tuple[int, ...], device: Any = "cpu") -> FrameworkModel:
    """Load a model into PyTorch. An exported program is moved to `device`; the caller moves any other network."""
    torch = need("torch", "framework=pytorch")
    if source.kind == "builtin":
        from dlio.models import in_torch

        graph = source.graph()
        return FrameworkModel(in_torch.build(graph, seed), graph.input_shape, graph)
    if source.kind == "exported":
        return _exported(source, stated_shape, device)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if source.kind == "torchvision":
            models = need("torchvision", source.name).models
            if source.target.lower() not in models.list_models():
                raise UsageError(
                    f"torchvision has no model {source.target}. torchvision.models.list_models() names them."
                )
            shape = stated_shape or _TORCHVISION_SHAPES.get(source.target.lower(), (3, 224, 224))
            # Turn off the weights of a backbone too, so that nothing is downloaded.
            parameters = inspect.signature(models.get_model_builder(source.target)).parameters
            options = dict.fromkeys({"weights", "weights_backbone"}.intersection(parameters))
            return FrameworkModel(models.get_model(source.target, **options), shape)
        return _module(torch, source, seed, stated_shape)


def _saved_model(source: ModelSource, stated: tuple[int, ...]) -> FrameworkModel:
    saved = need("tensorflow", source.name).saved_model.load(source.target)
    if not saved.signatures:
        raise UsageError(f"{source.name} has no signature to call. Save it with one, as keras.Model.export does.")
    function = saved.signatures.get("serving_default") or next(iter(saved.signatures.values()))
    name, spec = one_input(source, list(function.structured_input_signature[1].items()))
    shape = None if spec.shape.rank is None else spec.shape.as_list()

    def network(inputs: Any) -> Any:
        return function(**{name: inputs})

    # Keep `saved` alive, since its variables are freed with it.
    vars(network).update(saved=saved, variables=function.variables)
    return FrameworkModel(network, sample_shape(source, shape, stated), None, _fixed_batch(shape), spec.dtype.name)


def _application(keras: Any, source: ModelSource, stated: tuple[int, ...]) -> Any:
    builders = {name.lower(): value for name, value in vars(keras.applications).items() if inspect.isfunction(value)}
    if source.target.lower() not in builders:
        raise UsageError(f"keras.applications has no model {source.target}. Its names are such as ResNet50.")
    return builders[source.target.lower()](weights=None, input_shape=stated or None, classifier_activation=None)


@contextmanager
def _seeded(keras: Any, seed: int) -> Iterator[Callable[[], object]]:
    """Seed Keras, and afterwards restore Python's and NumPy's generators, which Keras seeds as well."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    reseed = partial(keras.utils.set_random_seed, seed % 2**31)
    reseed()
    try:
        yield reseed
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def for_tensorflow(source: ModelSource, seed: int, stated_shape: tuple[int, ...]) -> FrameworkModel:
    keras = need("tensorflow", "framework=tensorflow").keras
    if source.kind == "builtin":
        from dlio.models import in_keras

        graph = source.graph()
        return FrameworkModel(in_keras.build(graph, seed), in_keras.native_shape(graph), graph)
    if source.kind == "saved_model":
        return _saved_model(source, stated_shape)
    with _seeded(keras, seed) as reseed:
        return _keras_model(keras, source, reseed, stated_shape)


def _keras_model(
    keras: Any, source: ModelSource, reseed: Callable[[], object], stated_shape: tuple[int, ...]
) -> FrameworkModel:
    if source.kind == "keras_file":
        network = keras.models.load_model(source.target, compile=False)
    else:
        network = _application(keras, source, stated_shape) if source.kind == "keras" else _call(source, reseed)
    if not isinstance(network, keras.Model):
        raise UsageError(
            f"{source.name} returned a {type(network).__name__}, and not a keras.Model. "
            "For a PyTorch module, set framework=pytorch."
        )
    inputs = getattr(network, "inputs", None)
    if not inputs:
        shape = sample_shape(source, None, stated_shape)
        # The first call creates the weights, and must happen while the seed and the precision are in force.
        network(np.zeros((1, *shape), np.float32))
        return FrameworkModel(network, shape)
    model_input = one_input(source, inputs)
    return FrameworkModel(
        network,
        sample_shape(source, model_input.shape, stated_shape),
        None,
        _fixed_batch(model_input.shape),
        getattr(model_input.dtype, "name", model_input.dtype),  # Keras 2 gives a tf.DType
    )
