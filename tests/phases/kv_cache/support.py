"""Small traces, runs on them, and the plain model of a cache."""

import json
from collections import OrderedDict
from pathlib import Path

import dlio

TOKENS = 512
# Two conversations that share a system prompt. Unlimited room gives 7 hits and 7 writes.
PROMPTS = [[0, 1, 2], [0, 5], [0, 1, 2, 3, 4], [0, 5, 6], [0]]


def line_of(ids, timestamp=0):
    return json.dumps({"timestamp": timestamp, "input_length": TOKENS * len(ids), "output_length": 3, "hash_ids": ids})


def write_trace(prompts=PROMPTS, milliseconds=0):
    lines = (line_of(list(ids), number * milliseconds) for number, ids in enumerate(prompts))
    Path("trace.jsonl").write_text("".join(f"{line}\n" for line in lines))


def keys_of(others=None, **keys):
    """The overrides for `trace.jsonl` at speed 0, in blocks of 8 KiB."""
    own = {"folder": "cache", "trace": "trace.jsonl", "speed": 0, "bytes_per_token": 16} | keys
    return {"workflow.kv_cache": True} | {f"kv_cache.{key}": value for key, value in own.items()} | (others or {})


def words_of(others=None, **keys):
    return [f"{key}={'null' if value is None else value}" for key, value in keys_of(others, **keys).items()]


def serve(others=None, **keys):
    return dlio.run(dlio.load_workload(None, keys_of(others, **keys))).to_dict()


def counts_of(result):
    return tuple(result["kv_cache"][f"blocks_{name}"] for name in ("requested", "hit", "written", "evicted"))


def files(folder="cache"):
    return sorted(path for path in Path(folder).rglob("*") if path.is_file())


def modelled(prompts, room):
    """Return the counts of a plain LRU that serves one request at a time, and the ids that it ends with."""
    held = OrderedDict()
    hits = writes = evictions = 0
    for ids in prompts:
        hits += next((place for place, block in enumerate(ids) if block not in held), len(ids))
        for block in ids:
            writes += block not in held
            held[block] = True
            held.move_to_end(block)
            if len(held) > room:
                held.popitem(last=False)
                evictions += 1
    return (sum(map(len, prompts)), hits, writes, evictions), set(held)


def random_prompts(random, count):
    """Prompts that go on from a part of an earlier one, and now and then repeat an id or name an unrelated one."""
    prompts = [[0]]
    for number in range(1, count):
        earlier = random.choice(prompts)
        ids = earlier[: random.randint(0, len(earlier))] + [100 * number + new for new in range(random.randrange(5))]
        prompts.append(ids + random.choices(random.choice(prompts) or [0], k=random.random() < 0.2))
    return prompts
