"""The bytes that reach each rank, against slices that NumPy takes of what the safetensors library loads."""

from contextlib import nullcontext

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open

import dlio
from dlio._native import columns
from dlio.cluster import Cluster
from dlio.formats.safetensors import Tensor
from dlio.meters.progress import SILENT
from dlio.phases.base import RunContext
from dlio.phases.model_load.destination import CudaDestination, Destination
from dlio.phases.model_load.discovery import StoredModel, find_model
from dlio.phases.model_load.jobs import jobs_of
from dlio.phases.model_load.loader import Loader
from dlio.phases.model_load.patterns import staging
from dlio.phases.model_load.settings import with_sizes
from dlio.phases.model_load.slices import Partition, Slice
from dlio.storage import open_backend
from dlio.workload.keys.checkpoint import Parallelism
from tests.phases.model_load.support import PATTERNS, SMALL, keys_for, load, save_sharded, shards, slice_of

WIDE = SMALL | {"model.transformer.vocab_size": 30_001, "model_load.shard_bytes": "6MiB"}  # It takes several jobs.


class Kept(Destination):
    def __init__(self, lanes, buffer_bytes, weight_bytes):
        super().__init__(lanes, buffer_bytes)
        self.weights = np.zeros(weight_bytes, np.uint8)

    def deliver(self, lane, size, position):
        self.weights[position : position + size] = self.buffers[lane][:size]


def weights_of(rank, keys, destination=Kept):
    """Load as one of several ranks, and return what arrived."""
    workload = dlio.load_workload(None, keys)
    spread = workload.model.parallelism
    cluster = Cluster()
    cluster.rank = rank
    cluster.hosts = ("here",) * spread.replica_ranks
    backend = open_backend("model", workload.storage)
    workload = with_sizes(workload, backend)
    model = find_model(backend, "model", lambda: None, with_config=True)
    kept = destination(*staging(workload), Partition(model, spread).weight_bytes([rank]))
    Loader(RunContext(workload, cluster, SILENT), backend, model, kept).load_once(SILENT)
    return kept.weights


def expected(rank, ranks, *, by_name=False, wanted=lambda name: True):
    parts = []
    for path in shards():
        with safe_open(path, "np") as file:
            names = filter(wanted, file.keys() if by_name else file.offset_keys())
            parts += [slice_of(name, file.get_tensor(name), rank, ranks).tobytes() for name in names]
    return b"".join(parts)


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize(("rank", "ranks"), [(0, 1), (1, 2), (2, 4)])
def test_a_rank_gets_its_slices(pattern, rank, ranks):
    load(WIDE)
    assert weights_of(rank, keys_for(pattern=pattern, tensor=ranks)).tobytes() == expected(rank, ranks)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_slices_of_a_model_that_the_library_wrote(pattern):
    save_sharded()
    found = weights_of(2, keys_for(pattern=pattern, tensor=3)).tobytes()
    assert found == expected(2, 3, by_name=pattern != "parallel")


@pytest.mark.parametrize("engine", ["pread", "io_uring"], indirect=True)
@pytest.mark.parametrize(
    "keys",
    [{}, {"transfer_size": 70_000}, {"tensor": 2}, {"tensor": 2, "gap_bytes": 200}, {"pattern": "eager"}],
    ids=str,
)
@pytest.mark.parametrize("odirect", [False, True])
@pytest.mark.usefixtures("direct_reads")
def test_every_way_of_reading_brings_the_same_bytes(engine, keys, odirect):
    load(WIDE)
    found = weights_of(0, keys_for(odirect=odirect, **keys) | {"storage.engine": engine})
    assert found.tobytes() == expected(0, keys.get("tensor", 1))


def test_a_stage_loads_only_its_layers():
    load(SMALL | {"model.num_layers": 4})
    first = ("model.embed_tokens", "model.layers.0", "model.layers.1")
    keys = keys_for(tensor=2, pipeline=2)
    assert weights_of(1, keys).tobytes() == expected(1, 2, wanted=lambda name: name.startswith(first))
    assert weights_of(2, keys).tobytes() == expected(0, 2, wanted=lambda name: not name.startswith(first))


@pytest.mark.parametrize(
    ("name", "dtype", "shape", "second_half"),
    [
        ("h.0.attn.c_attn.weight", "U8", (4, 12), Slice(6, 6, 4, 12)),
        ("h.0.mlp.c_proj.weight", "U8", (12, 4), Slice(24, 24, 1, 48)),
        ("h.0.attn.c_attn.bias", "U8", (48,), Slice(24, 24, 1, 48)),
        ("h.0.mlp.c_proj.bias", "U8", (48,), Slice(0, 48)),
        ("layers.0.q_proj.qweight", "U8", (4, 12), Slice(6, 6, 4, 12)),
        ("layers.0.experts.7.w2.weight", "U8", (4, 12), Slice(6, 6, 4, 12)),
        ("layer.0.attention.output.dense.weight", "U8", (4, 12), Slice(6, 6, 4, 12)),
        ("layers.0.experts.up_proj.weight", "U8", (2, 4, 6), Slice(12, 12, 2, 24)),
        ("layers.0.up_proj.weight_scale", "U8", (1, 48), Slice(0, 48)),
        ("layers.0.o_proj.weight", "F4", (32, 3), Slice(0, 48)),
        ("layers.0.mlp.gate.weight", "U8", (4, 12), Slice(0, 48)),
    ],
)
def test_other_models_names(name, dtype, shape, second_half):
    tensor = Tensor(dtype, shape, 0, 48)
    partition = Partition(StoredModel(["a"], [48], [{name: tensor}]), Parallelism(tensor=2))
    assert partition.slice_of(name, tensor, 1) == second_half
    assert bool(partition.warnings()) == name.endswith(("c_proj.bias", "gate.weight"))


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(1, 90)), max_size=12), st.integers(1, 64), st.randoms())
def test_jobs_cover_the_ranges_in_order_and_fit_a_buffer(gaps_and_lengths, span, random):
    ranges = columns.table(len(gaps_and_lengths))
    end = 0
    for row, (gap, length) in zip(random.sample(range(len(ranges)), len(ranges)), gaps_and_lengths, strict=True):
        ranges[row, [columns.OFFSET, columns.LENGTH]] = (end + gap, length)
        end += gap + length
    wanted = [at for _, _, length, offset, *_ in ranges.tolist() for at in range(offset, offset + length)]
    found = []
    for job in jobs_of(ranges, span, 0):
        assert job.position == len(found)
        for _, at, length, offset, *_ in job.ranges.tolist():
            assert at == len(found) - job.position
            found += range(offset, offset + length)
        assert 0 < job.size == len(found) - job.position <= span
    assert found == wanted


def on_the_gpu(lanes, buffer_bytes, weight_bytes):
    return CudaDestination(lanes, buffer_bytes, "cuda:0", weight_bytes)


def test_the_copies_to_a_device_with_the_cpu_in_its_place(monkeypatch):
    import torch

    empty = torch.empty
    monkeypatch.setattr("dlio.compute.pytorch.cuda_device", lambda name: torch.device("cpu"))
    monkeypatch.setattr(torch, "empty", lambda *size, pin_memory=False, **options: empty(*size, **options))
    monkeypatch.setattr(torch.cuda, "Stream", torch.Stream)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    load(WIDE)
    assert weights_of(1, keys_for(tensor=2), on_the_gpu).numpy().tobytes() == expected(1, 2)


@pytest.mark.gpu
@pytest.mark.parametrize("pattern", PATTERNS)
def test_the_weights_reach_the_gpu(pattern):
    assert load(WIDE | {"model.device": "cuda"}, pattern=pattern)["model_load"]["per_rank"][0]["copy_seconds"] > 0
    weights = weights_of(1, keys_for(pattern=pattern, tensor=2), on_the_gpu)
    assert weights.is_cuda
    assert weights.cpu().numpy().tobytes() == expected(1, 2)
