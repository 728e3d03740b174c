import asyncio
import contextlib
import gc
import os
import subprocess
import sys
import threading

import numpy as np
import pytest

import dlio
from tests.support import FORMATS, generate, load, read_with_library, workload


def test_batches_and_len():
    expected = np.array(read_with_library("hdf5", generate("hdf5", 2, 5, None, record_dims=[2, 3])))
    with dlio.Loader(workload(reader={"batch_size": 4})) as loader:
        assert len(loader) == 3
        batches = list(loader)
    assert [batch.ids.tolist() for batch in batches] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    np.testing.assert_array_equal(np.concatenate([batch.array() for batch in batches]), expected)
    np.testing.assert_array_equal(batches[0][-1], expected[3])
    assert np.shares_memory(batches[0].array(), batches[0][1])
    with pytest.raises(IndexError):
        batches[2][2]
    with pytest.raises(dlio.DlioError, match="one epoch"):
        iter(loader)


def test_samples_of_different_sizes_cannot_be_stacked():
    generate(record_length_bytes_stdev=50)
    with dlio.Loader(workload(reader={"batch_size": 4})) as loader, pytest.raises(dlio.DlioError, match="stacked"):
        next(loader).array()


@pytest.mark.parametrize("name", FORMATS)
def test_kept_samples_never_change_while_other_buffers_are_reused(name):
    generate(name, 2, 40, 200_000)
    with dlio.Loader(workload(reader={"queue_bytes": "1MiB", "read_threads": 2})) as loader:
        kept = [(batch[0], batch[0].copy()) for batch in loader if batch.ids[0] % 3 == 0]
    assert len(kept) == 27
    assert all(np.array_equal(view, copy) for view, copy in kept)


@pytest.mark.parametrize("engine", ["pread", "aiofiles"])
@pytest.mark.parametrize("compression", ["none", "gzip"])
@pytest.mark.parametrize("threads", [None, 2])
@pytest.mark.parametrize("ending", ["break", "abandon", "unstarted"])
def test_ending_early_leaves_no_thread_or_descriptor(ending, threads, compression, engine):
    """The fixture that every test has looks for them. The latency would hold a reader that is not cut short."""
    generate("tfrecord", 3, 50, 40_000, compression=compression)
    storage = {"engine": engine, "added_latency": 0.01 if ending == "break" else 1000}
    loader = dlio.Loader(workload(storage=storage, reader={"read_threads": 2, "computation_threads": threads}))
    if ending == "break":
        with loader:
            assert next(loader).ids.tolist() == [0]
        with pytest.raises(dlio.DlioError, match="closed"):
            next(loader)
    else:
        assert ending == "unstarted" or loader.__enter__() is loader
        del loader
        gc.collect()


def test_async_for_gives_the_same_and_lets_the_loop_run():
    generate()
    reader = {"batch_size": 3, "sample_shuffle": "seed"}
    ticks = []

    async def tick():
        while True:
            ticks.append(await asyncio.sleep(0))

    async def main():
        ticker = asyncio.create_task(tick())
        async with dlio.Loader(workload(reader=reader, storage={"added_latency": 0.01})) as loader:
            ids = [number async for batch in loader for number in batch.ids.tolist()]
        ticker.cancel()
        return ids, list(load(reader=reader))  # the blocking form works inside a running loop too

    asynchronous, blocking = asyncio.run(main())
    assert asynchronous == blocking
    assert ticks


def test_a_cancelled_task_ends_the_loader():
    generate()

    async def consume():
        async with dlio.Loader(workload(storage={"added_latency": 1000})) as loader:
            await anext(loader)

    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(consume(), 0.2))


def held():
    return len(os.listdir("/proc/self/fd")), [one.name for one in threading.enumerate() if one.name.startswith("dlio")]


def crowded_loader(**storage):
    """Its queue is small, so that it is still reading when it is left."""
    return dlio.Loader(workload(reader={"queue_bytes": "100KiB", "read_threads": 2}, storage=storage))


@pytest.mark.parametrize("way", ["break", "raise", "async break", "cancel a step", "cancel a wait", "stall"])
def test_leaving_a_loop_closes_a_loader_that_is_still_referred_to(way):
    generate("tfrecord", 3, 50, 40_000)

    async def consume(loader):
        async for _ in loader:
            if way == "async break":
                break
            await asyncio.sleep(1000)

    async def main():
        gc.collect()
        before = held()
        waits = way in ("cancel a wait", "stall")
        loader = crowded_loader(added_latency=1000 if waits else None, stall_timeout=0.05 if way == "stall" else 0)
        assert held() != before
        if way in ("break", "raise"):
            with contextlib.suppress(KeyError):
                for _ in loader:
                    if way == "raise":
                        raise KeyError
                    break
        else:
            task = asyncio.create_task(consume(loader))
            await asyncio.wait([task], timeout=0.2 if way.startswith("cancel") else None)
            task.cancel()
            await asyncio.wait([task])
            assert task.cancelled() or isinstance(task.exception(), dlio.DlioError) == (way == "stall")
        assert held() == before
        with pytest.raises(dlio.DlioError, match="closed"):
            next(loader)

    asyncio.run(main())


def test_inside_with_a_loop_can_be_taken_up_again():
    generate()
    with dlio.Loader(workload()) as loader:
        first = next(iter(loader))
        assert [batch.ids[0] for batch in (first, *loader)] == list(range(10))


def test_the_library_is_quiet_and_loads_no_mpi_or_framework():
    program = """if True:
        import signal, sys, dlio
        assert "numpy" not in sys.modules
        workload = dlio.load_workload(None, {"dataset.compression": "gzip"})
        dlio.generate(workload)
        assert dlio.run(workload).to_dict()["warnings"]
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        assert not {"mpi4py", "tensorflow", "torch", "h5py", "rich", "pydantic"} & set(sys.modules)
        left_open = dlio.Loader(workload)
        next(left_open)
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60, check=False)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_the_public_names():
    assert all(getattr(dlio, name).__doc__ for name in dlio.__all__)
    with pytest.raises(dlio.DlioError, match="load_workload"):
        dlio.run("demo")


def test_a_loader_survives_a_change_of_directory_and_refuses_a_fork(monkeypatch):
    generate()
    loader = dlio.Loader(workload())
    monkeypatch.chdir("/")
    with monkeypatch.context() as child:
        child.setattr(os, "getpid", lambda: -1)
        with pytest.raises(dlio.DlioError, match="fork"):
            next(loader)
    assert len(list(loader)) == 10


def test_a_loader_that_stalls_names_the_file():
    generate()
    slow = workload(storage={"added_latency": 1000, "stall_timeout": 0.2})
    with pytest.raises(dlio.DlioError, match=r"stalled: reading .*img_0_of_2"), dlio.Loader(slow) as loader:
        next(loader)
