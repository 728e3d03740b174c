"""The tensors and the files of a generated model. They are named and sharded as Hugging Face saves a Llama."""

import json
import math
from collections.abc import Iterator
from typing import NamedTuple

from dlio.documents import Json
from dlio.errors import UsageError
from dlio.workload import Workload
from dlio.workload.keys.checkpoint import ELEMENT_BYTES, ModelKeys

VERSION = 1
INDEX = "model.safetensors.index.json"
CONFIG = "config.json"
MARK = "dlio"  # Each generated file has this key, by which a later run tells it from a user's file of the same name.
HEADER_START = f'{{"__metadata__":{{"{MARK}":'.encode()

_SAFETENSORS_TYPES = {"fp16": "F16", "bf16": "BF16", "fp32": "F32", "fp64": "F64", "int8": "I8", "uint8": "U8"}
_MOST_LAYERS = 10_000
_MOST_BYTES = 1 << 56

Shape = tuple[int, ...]


class Shard(NamedTuple):
    """One file of a generated model."""

    name: str
    shapes: dict[str, Shape]
    header: bytes  # with its length in front
    data_bytes: int

    @property
    def size(self) -> int:
        return len(self.header) + self.data_bytes


def _tensors(model: ModelKeys) -> Iterator[tuple[str, Shape]]:
    shape = model.transformer
    hidden = shape.hidden_size
    ffn = shape.ffn_hidden_size
    key_width = hidden // shape.num_attention_heads * shape.num_kv_heads
    layer_shapes = {
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (key_width, hidden),
        "self_attn.v_proj": (key_width, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_proj": (ffn, hidden),
        "mlp.up_proj": (ffn, hidden),
        "mlp.down_proj": (hidden, ffn),
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
    }
    yield "model.embed_tokens.weight", (shape.vocab_size, hidden)
    for layer in range(model.num_layers or 0):
        for name, sizes in layer_shapes.items():
            yield f"model.layers.{layer}.{name}.weight", sizes
    yield "model.norm.weight", (hidden,)
    yield "lm_head.weight", (shape.vocab_size, hidden)


def _shard(name: str, shapes: dict[str, Shape], datatype: str) -> Shard:
    """The safetensors library orders the tensors by name, and pads the header to a multiple of 8 bytes."""
    entries: Json = {"__metadata__": {MARK: str(VERSION), "format": "pt"}}
    start = 0
    for tensor, shape in sorted(shapes.items()):
        end = start + math.prod(shape) * ELEMENT_BYTES[datatype]
        entries[tensor] = {"dtype": _SAFETENSORS_TYPES[datatype], "shape": shape, "data_offsets": (start, end)}
        start = end
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return Shard(name, shapes, len(text).to_bytes(8, "little") + text, start)


def _shards(model: ModelKeys, shard_bytes: int) -> list[Shard]:
    groups: list[dict[str, Shape]] = []
    room = 0
    for name, shape in _tensors(model):
        size = math.prod(shape) * ELEMENT_BYTES[model.model_datatype]
        if size > room or not groups:
            groups.append({})
            room = shard_bytes
        groups[-1][name] = shape
        room -= size
    names = (f"model-{number + 1:05}-of-{len(groups):05}.safetensors" for number in range(len(groups)))
    return [_shard(name, shapes, model.model_datatype) for name, shapes in zip(names, groups, strict=True)]


class GeneratedModel:
    """The model that a workload's keys describe. Its bytes follow from its `recipe`."""

    def __init__(self, workload: Workload) -> None:
        model = workload.model
        shape = model.transformer
        if (model.num_layers or 0) > _MOST_LAYERS:
            raise UsageError(
                f"model.num_layers is {model.num_layers:,}. A generated model has {_MOST_LAYERS:,} at most."
            )
        if shape.hidden_size < shape.num_attention_heads:
            raise UsageError(
                f"model.transformer.hidden_size is {shape.hidden_size}, which leaves some of the "
                f"{shape.num_attention_heads} heads empty. Lower model.transformer.num_attention_heads."
            )
        self._model = model
        self.seed = workload.train.seed
        self.shards = _shards(model, workload.model_load.shard_bytes)
        self.size = sum(shard.size for shard in self.shards)
        if self.size > _MOST_BYTES:
            raise UsageError("the sizes in model.transformer are too large for any storage. Check them.")
        self.recipe: Json = {
            "version": VERSION,
            "seed": self.seed,
            "num_layers": model.num_layers,
            "model_datatype": model.model_datatype,
            **shape.to_json(),
            "shard_bytes": workload.model_load.shard_bytes,
        }

    def index(self) -> bytes:
        """Return the text of the index."""
        total = sum(shard.data_bytes for shard in self.shards)
        weight_map = {tensor: shard.name for shard in self.shards for tensor in shard.shapes}
        document = {"metadata": {"total_size": total, MARK: self.recipe}, "weight_map": weight_map}
        return json.dumps(document, indent=2, sort_keys=True).encode() + b"\n"

    def config(self) -> bytes:
        """Return the text of `config.json`, which gives the model's shape to a loader."""
        shape = self._model.transformer
        document = {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "vocab_size": shape.vocab_size,
            "hidden_size": shape.hidden_size,
            "intermediate_size": shape.ffn_hidden_size,
            "num_hidden_layers": self._model.num_layers,
            "num_attention_heads": shape.num_attention_heads,
            "num_key_value_heads": shape.num_kv_heads,
            "tie_word_embeddings": False,
            "metadata": {MARK: {"version": VERSION}},
        }
        return json.dumps(document, indent=2).encode() + b"\n"
