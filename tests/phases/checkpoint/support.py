"""A small transformer, and what the published formula says of it."""

from pathlib import Path

import dlio

MIB = 1 << 20
RECORD = ".dlio-checkpoint.json"
ALONE = {"workflow.train": False, "workflow.checkpoint": True}
# No size divides by the ranks, so that a byte lost to rounding shows.
SHAPE = {"vocab_size": 1001, "hidden_size": 67, "ffn_hidden_size": 131, "num_attention_heads": 8, "num_kv_heads": 2}
SMALL = {"model.num_layers": 3} | {f"model.transformer.{key}": value for key, value in SHAPE.items()}


def parameters(layers, vocab_size, hidden_size, ffn_hidden_size, num_attention_heads, num_kv_heads):
    h = hidden_size
    layer = 2 * h + h * (h + 2 * (h // num_attention_heads) * num_kv_heads) + h * h + 3 * h * ffn_hidden_size
    return 2 * vocab_size * h + h + layers * layer


PARAMETERS = parameters(3, **SHAPE)


def spread(**degrees):
    return {f"model.parallelism.{key}": value for key, value in degrees.items()}


def plain(size):
    """A model that is one file."""
    return {"model.model_size_bytes": size}


def keys_for(writes=0, reads=0, model=SMALL, **keys):
    keys |= {"num_checkpoints_write": writes, "num_checkpoints_read": reads}
    return ALONE | model | {f"checkpoint.{key}": value for key, value in keys.items()}


def words(keys):
    return [f"{key}={value}" for key, value in keys.items()]


def alone(*counts, **keys):
    """Run checkpoints with no training, and return the result."""
    return dlio.run(dlio.load_workload(None, keys_for(*counts, **keys))).to_dict()


def step(number):
    return f"global_epoch1_step{number}"


def contents(folder="checkpoints"):
    return sorted(path.name for path in Path(folder).iterdir())


def shards(number=1, folder="checkpoints"):
    return {path.name: path.stat().st_size for path in Path(folder, step(number)).glob("*.pt")}
