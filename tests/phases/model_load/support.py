"""A small Llama, and the safetensors library as the oracle for its slices."""

from pathlib import Path

import numpy as np

import dlio

INDEX = "model.safetensors.index.json"
SHAPE = {"vocab_size": 1001, "hidden_size": 96, "ffn_hidden_size": 250, "num_attention_heads": 8, "num_kv_heads": 2}
LOADING = {"workflow.model_load": True}
SMALL = {"model.num_layers": 3, "model_load.shard_bytes": 300_000} | {
    f"model.transformer.{key}": value for key, value in SHAPE.items()
}
PATTERNS = ("parallel", "mmap", "eager", "prefetch")


def keys_for(model=SMALL, **keys):
    """`tensor`, `pipeline` and `data` are the model's parallelism. Other names are `model_load` keys."""
    degrees = {f"model.parallelism.{key}": keys.pop(key) for key in ("tensor", "pipeline", "data") if key in keys}
    return LOADING | model | degrees | {f"model_load.{key}": value for key, value in keys.items()}


def words(model=SMALL, **keys):
    return [f"{key}={value}" for key, value in keys_for(model, **keys).items()]


def load(model=SMALL, **keys):
    """Run a load in this process, and return the result."""
    return dlio.run(dlio.load_workload(None, keys_for(model, **keys))).to_dict()


def shards(folder="model"):
    return sorted(Path(folder).glob("*.safetensors"))


def tensors_of(folder="model"):
    from safetensors.numpy import load_file

    return {name: tensor for path in shards(folder) for name, tensor in load_file(path).items()}


def slice_of(name, tensor, rank, ranks, kv_heads=SHAPE["num_kv_heads"]):
    """A rank's part of one of a Llama's tensors, as Megatron and vLLM divide it."""
    module = name.split(".")[-2]
    if "norm" in module:
        return tensor
    if module in ("k_proj", "v_proj") and ranks > kv_heads:
        return np.split(tensor, kv_heads)[rank // (ranks // kv_heads)]
    axis = 1 if module in ("o_proj", "down_proj") else 0
    size = tensor.shape[axis]
    return tensor.take(range(size * rank // ranks, size * (rank + 1) // ranks), axis)


def snapshot(folder="model"):
    """Everything about a folder that a write to it would change."""
    paths = [Path(folder), *Path(folder).rglob("*")]
    return {path: (path.stat().st_ctime_ns, path.is_file() and path.read_bytes()) for path in paths}


def save_sharded(folder="model", files=3):
    """Save a model with the safetensors library, and an index as Hugging Face writes it. Return the tensors."""
    import json

    from safetensors.numpy import save_file

    random = np.random.default_rng(0)
    Path(folder).mkdir(exist_ok=True)
    tensors = {}
    weight_map = {}
    for number in range(files):
        own = {
            f"model.layers.{number}.mlp.up_proj.weight": random.random((70, 33), np.float32),
            f"model.layers.{number}.mlp.down_proj.weight": random.random((33, 70)).astype(np.float16),
            f"model.layers.{number}.input_layernorm.weight": random.random(33),
        }
        name = f"model-{number + 1:05}-of-{files:05}.safetensors"
        save_file(own, Path(folder, name), {"format": "pt"})
        tensors |= own
        weight_map |= dict.fromkeys(own, name)
    total = sum(tensor.nbytes for tensor in tensors.values())
    Path(folder, INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}, indent=2))
    return tensors
