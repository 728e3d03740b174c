"""Loads a source into PyTorch or TensorFlow."""

import importlib
import inspect
import os
import sys
import warnings
from typing import Any, NamedTuple

from dlio.errors import UsageError, gist
from dlio.extras import need
from dlio.models import zoo
from dlio.models.graph import Graph
from dlio.models.sources import Source

_TORCHVISION_SHAPES = {"inception_v3": (3, 299, 299)}


class Loaded(NamedTuple):
    network: Any  # a torch.nn.Module; a keras.Model; or a saved model's function of one tensor
    input_shape: tuple[int, ...]  # one sample's, in the network's own layout
    graph: Graph | None = None  # of a built-in one
    fixed_batch: int | None = None
    dtype: str = "float32"  # of the input

    def check_stored(self, source: Source, precision: str) -> None:
        """Refuse a precision that a stored graph was not made in."""
        if self.dtype not in ("float32", "float16", "bfloat16"):
            raise UsageError(
                f"{source.name} takes {self.dtype}, and dlio gives a model floats. Wrap it in one that casts."
            )
        if precision != self.dtype:
            raise UsageError(f"{source.name} is stored in {self.dtype}. Set model.precision={self.dtype}.")


def _call(source: Source) -> Any:
    module, _, name = source.target.partition(":")
    sys.path.append(os.getcwd())  # as `python -m` would find it
    try:
        function = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise UsageError(f"model.name is {source.name}, which does not load: {gist(error)}.") from error
    finally:
        sys.path.remove(os.getcwd())
    return function()


def sample_shape(source: Source, own: Any, stated: tuple[int, ...]) -> tuple[int, ...]:
    """`own` is the shape of the model's batches, with None for a free axis, or None if it does not say."""
    if own is not None and all(isinstance(size, int) for size in own[1:]):
        return tuple(own[1:])
    if not stated:
        raise UsageError(f"{source.name} does not say how large a sample is. Set model.input_shape, as in [3,224,224].")
    return stated


def one_input(source: Source, inputs: list[Any]) -> Any:
    if len(inputs) != 1:
        raise UsageError(
            f"{source.name} takes {len(inputs)} inputs, and dlio gives a model one. Wrap it in a model of one."
        )
    return inputs[0]


def _batch(shape: Any) -> int | None:
    return shape[0] if shape and isinstance(shape[0], int) else None


def _exported(source: Source, stated: tuple[int, ...]) -> Loaded:
    program = need("torch", source.name).export.load(source.target)
    names = program.graph_signature.user_inputs
    example = one_input(source, [node.meta["val"] for node in program.graph.nodes if node.name in names])
    shape, dtype = tuple(example.shape), str(example.dtype).removeprefix("torch.")
    return Loaded(program.module(), sample_shape(source, shape, stated), None, _batch(shape), dtype)


def _torchscript(source: Source) -> Any:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that the format is deprecated, which does not help to read it
            return need("torch", source.name).jit.load(source.target, "cpu")
    except RuntimeError:
        raise UsageError(
            f"{source.name} is not TorchScript. Weights alone are not a model: save it with torch.export as a .pt2 "
            "file, or set model.name to a package.module:function that builds it."
        ) from None


def for_torch(source: Source, seed: int, stated_shape: tuple[int, ...]) -> Loaded:
    torch = need("torch", "framework=pytorch")
    if source.kind == "builtin":
        from dlio.models import in_torch

        graph = zoo.graph_named(source.target)
        return Loaded(in_torch.build(graph, seed), graph.input_shape, graph)
    if source.kind == "exported":
        return _exported(source, stated_shape)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if source.kind == "torchvision":
            models = need("torchvision", source.name).models
            if source.target.lower() not in models.list_models():
                raise UsageError(
                    f"torchvision has no model {source.target}. torchvision.models.list_models() names them."
                )
            shape = stated_shape or _TORCHVISION_SHAPES.get(source.target.lower(), (3, 224, 224))
            # With no weights for a backbone either, nothing is downloaded.
            takes = inspect.signature(models.get_model_builder(source.target)).parameters
            options = dict.fromkeys({"weights", "weights_backbone"}.intersection(takes))
            return Loaded(models.get_model(source.target, **options), shape)
        network = _torchscript(source) if source.kind == "torchscript" else _call(source)
    if not isinstance(network, torch.nn.Module):
        raise UsageError(
            f"{source.name} returned a {type(network).__name__}, and not a torch.nn.Module. "
            "For a Keras model, set framework=tensorflow."
        )
    return Loaded(network, sample_shape(source, None, stated_shape or tuple(getattr(network, "input_shape", ()))))


def _saved_model(source: Source, stated: tuple[int, ...]) -> Loaded:
    saved = need("tensorflow", source.name).saved_model.load(source.target)
    if not saved.signatures:
        raise UsageError(f"{source.name} has no signature to call. Save it with one, as keras.Model.export does.")
    function = saved.signatures.get("serving_default") or next(iter(saved.signatures.values()))
    name, spec = one_input(source, list(function.structured_input_signature[1].items()))
    shape = None if spec.shape.rank is None else spec.shape.as_list()

    def network(inputs: Any) -> Any:
        return function(**{name: inputs})

    vars(network).update(saved=saved, variables=function.variables)  # they die with `saved`
    return Loaded(network, sample_shape(source, shape, stated), None, _batch(shape), spec.dtype.name)


def _application(keras: Any, source: Source, stated: tuple[int, ...]) -> Any:
    builders = {name.lower(): value for name, value in vars(keras.applications).items() if inspect.isfunction(value)}
    if source.target.lower() not in builders:
        raise UsageError(f"keras.applications has no model {source.target}. Its names are such as ResNet50.")
    return builders[source.target.lower()](weights=None, input_shape=stated or None, classifier_activation=None)


def for_tensorflow(source: Source, seed: int, stated_shape: tuple[int, ...]) -> Loaded:
    keras = need("tensorflow", "framework=tensorflow").keras
    if source.kind == "builtin":
        from dlio.models import in_keras

        graph = zoo.graph_named(source.target)
        return Loaded(in_keras.build(graph, seed), in_keras.native_shape(graph), graph)
    if source.kind == "saved_model":
        return _saved_model(source, stated_shape)
    keras.utils.set_random_seed(seed % 2**31)
    if source.kind == "keras_file":
        network = keras.models.load_model(source.target, compile=False)
    else:
        network = _application(keras, source, stated_shape) if source.kind == "keras" else _call(source)
    if not isinstance(network, keras.Model):
        raise UsageError(
            f"{source.name} returned a {type(network).__name__}, and not a keras.Model. "
            "For a PyTorch module, set framework=pytorch."
        )
    if not (inputs := getattr(network, "inputs", None)):
        return Loaded(network, sample_shape(source, None, stated_shape))
    only = one_input(source, inputs)
    return Loaded(network, sample_shape(source, only.shape, stated_shape), None, _batch(only.shape), only.dtype)
