import gc
import json
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import dlio
from tests.support import generate, launcher, load, workload

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def numbered(counts, dtype="<i4"):
    """Files whose samples each hold their own id."""
    Path("data").mkdir()
    for file, ids in enumerate(np.split(np.arange(sum(counts)), np.cumsum(counts)[:-1])):
        np.savez(f"data/part{file}.npz", x=np.repeat(ids, 6).reshape(-1, 2, 3).astype(dtype))


def data_loader(dataset, **options):
    from torch.utils.data import DataLoader

    return DataLoader(dataset, **options)


def ids_of(batches):
    return [number for batch in batches for number in batch[:, 0, 0].tolist()]


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("dlio")]


@pytest.mark.parametrize("batched", [False, True])
def test_tensors_lie_in_the_buffers_that_were_read_into(batched, monkeypatch):
    generate("hdf5", 1, 8, None, record_dims=[2, 3], record_element_type="float32")
    expected = load()
    addresses = []
    take = dlio.Batch.__getitem__

    def spy(batch, position):
        addresses.append((sample := take(batch, position)).ctypes.data)
        return sample

    monkeypatch.setattr(dlio.Batch, "__getitem__", spy)
    dataset = dlio.torch_dataset(workload(reader={"batch_size": 4}), batched=batched)
    tensors = list(dataset)
    assert len(dataset) == len(tensors) == (2 if batched else 8)
    assert [tensor.data_ptr() for tensor in tensors] == addresses
    assert tensors[0].shape == (4, 2, 3)[not batched :]
    assert b"".join(tensor.numpy().tobytes() for tensor in tensors) == b"".join(map(bytes, expected.values()))


@pytest.mark.parametrize("access", ["indexed", "stream"])
@pytest.mark.parametrize(("counts", "workers"), [((7, 0, 12, 4), 3), ((5, 5), 2), ((2,), 3)])
def test_workers_give_each_sample_once(counts, workers, access):
    numbered(counts)
    reader = {"access": access, "batch_size": 3, "sample_shuffle": "random", "file_shuffle": "random"}
    dataset = dlio.torch_dataset(workload(reader=reader), batched=True)
    batches = list(data_loader(dataset, batch_size=None, num_workers=workers))
    assert sorted(ids_of(batches)) == list(range(sum(counts)))
    assert len(batches) == len(dataset)


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_set_epoch_reaches_persistent_workers(start):
    numbered((20, 20))
    reader = {"sample_shuffle": "seed"}
    dataset = dlio.torch_dataset(workload(reader=reader), epoch=4)
    loader = data_loader(dataset, batch_size=8, num_workers=1, persistent_workers=True, multiprocessing_context=start)
    fourth = ids_of(loader)
    dataset.set_epoch(5)
    assert list(load(epoch=4, reader=reader)) == fourth != ids_of(loader) == list(load(epoch=5, reader=reader))
    with pytest.raises(dlio.DlioError, match="counted from 0"):
        dataset.set_epoch(-1)


def test_under_mpiexec_workers_share_their_ranks_samples_and_call_no_mpi():
    numbered((9, 14, 6))
    program = """if True:
        import json, os, torch, dlio
        from mpi4py import MPI
        from dlio.cluster.mpi import MpiCluster

        def forbid_mpi(_):
            for method in ("sync", "check", "gather", "first"):
                setattr(MpiCluster, method, None)
            for name in ("cluster", "library.shard_reader", "library.loader"):
                setattr(__import__("sys").modules["dlio." + name], "connect", None)

        rank = MPI.COMM_WORLD.rank
        keys = {"reader.sample_shuffle": "random", "reader.batch_size": 2}
        dataset = dlio.torch_dataset(dlio.load_workload(None, keys))
        loader = torch.utils.data.DataLoader(dataset, None, num_workers=1 + rank, worker_init_fn=forbid_mpi)
        with open(f"rank{rank}.json", "w") as out:
            json.dump([int(sample[0, 0]) for sample in loader], out)
    """
    subprocess.run([*launcher(2), sys.executable, "-c", program], timeout=120, check=True)
    first, second = (json.loads(Path(f"rank{rank}.json").read_text()) for rank in (0, 1))
    assert (len(first), sorted(first + second)) == (15, list(range(29)))


def test_each_pass_of_a_tf_dataset_is_the_next_epoch():
    numbered((7, 6), ">i4")  # which no framework takes as it lies
    reader = {"sample_shuffle": "seed", "batch_size": 4}
    dataset = dlio.tf_dataset(workload(reader=reader), epoch=2, batched=True)
    assert (dataset.element_spec.shape.as_list(), dataset.element_spec.dtype.name) == ([None, 2, 3], "int32")
    for epoch in (2, 3):
        assert ids_of(dataset.as_numpy_iterator()) == list(load(epoch=epoch, reader=reader))


@pytest.mark.parametrize("adapter", ["torch_dataset", "tf_dataset"])
def test_samples_of_many_sizes_and_an_early_break(adapter):
    generate("tfrecord", 2, 40, 20_000, record_length_bytes_stdev=500)
    dataset = getattr(dlio, adapter)(workload(reader={"queue_bytes": "50KiB"}))
    assert [sample.numpy().tobytes() for sample in dataset] == [sample.tobytes() for sample in load().values()]
    gc.collect()
    for _ in dataset:
        assert our_threads()
        break
    assert not our_threads()


@pytest.mark.parametrize(("adapter", "package"), [("torch_dataset", "torch"), ("tf_dataset", "tensorflow")])
def test_refusals(adapter, package, monkeypatch):
    numbered((3,), "i4,f4")
    with pytest.raises(dlio.DlioError, match="a tensor cannot hold"):
        getattr(dlio, adapter)(workload())
    with pytest.raises(dlio.DlioError, match="may not call MPI"):
        getattr(dlio, adapter)(workload(reader={"file_access": "collective"}))
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(dlio.DlioError, match=rf"pip install 'dlio\[{package}\]'"):
        getattr(dlio, adapter)(workload())
