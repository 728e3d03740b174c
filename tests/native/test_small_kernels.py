import importlib
import pickle
import re
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from dlio._native import columns
from dlio._native.buffers import Pool
from dlio._native.clock import Waiter
from dlio._native.histogram import Histogram

NATIVE = Path(columns.__file__).parent


def test_merged_histograms_give_quantiles_within_their_bound():
    values = np.random.default_rng(0).lognormal(-8, 2, 20_000)
    merged = Histogram()
    other = Histogram()
    for i, value in enumerate(values):
        (merged if i % 3 else other).add(value)
    merged.merge(pickle.loads(pickle.dumps(other)))
    assert merged.count == len(values)
    assert merged.most_ns == pytest.approx(values.max() * 1e9, abs=1)
    assert merged.total_ns == pytest.approx(values.sum() * 1e9)
    for share in (0.01, 0.5, 0.99, 1):
        assert merged.quantile(share) == pytest.approx(np.quantile(values, share, method="inverted_cdf"), rel=1 / 128)


def test_a_buffer_is_reused_only_after_its_last_view_dies():
    pool = Pool()
    first = pool.take(1 << 20)
    address = first.ctypes.data
    view = first[100:].view(np.float32)
    del first
    second = pool.take(1 << 20)
    assert second.ctypes.data != address
    del view
    assert pool.take(1 << 20).ctypes.data == address
    pool.close()
    second[:] = 1
    assert second.sum() == 1 << 20


def test_a_large_idle_block_serves_several_buffers_with_its_own_pages():
    pool = Pool()
    pool.take(24 << 20)[:] = 7
    buffers = [pool.take(size << 20) for size in (2, 6, 4)]
    for number, buffer in enumerate(buffers):
        assert (buffer == 7).all()
        buffer[:] = number
    assert [set(np.unique(buffer)) for buffer in buffers] == [{0}, {1}, {2}]


def test_a_closed_pool_leaves_the_next_no_more_than_64_mib():
    held = Pool()
    others = [held.take(1 << 20) for _ in range(256)]  # They use up whatever earlier tests have left.
    first = Pool()
    buffers = [first.take(4 << 20) for _ in range(20)]
    for buffer in buffers:
        buffer[0] = 7
    alive = buffers.pop()
    del buffers, buffer
    first.close(leave_spare=True)
    second = Pool()
    taken = [second.take(4 << 20) for _ in range(20)]
    assert [buffer[0] for buffer in taken] == [7] * 16 + [0] * 4
    assert not any(np.shares_memory(alive, buffer) for buffer in taken + others)


@pytest.mark.parametrize("busy", [False, True])
def test_a_wait_is_never_short_and_releases_the_gil(busy):
    go = threading.Event()
    order = []
    interval = sys.getswitchinterval()
    other = threading.Thread(target=lambda: go.wait() and order.append("other"))
    other.start()
    sys.setswitchinterval(1000)  # now only a release of the GIL lets the other thread run
    try:
        go.set()
        start = time.monotonic()
        waited = Waiter(busy).wait(0.3)
        order.append("waiter")
    finally:
        sys.setswitchinterval(interval)
        other.join()
    assert 0.3 <= waited + 1e-9 <= time.monotonic() - start + 1e-9
    assert order == ["other", "waiter"]


def test_python_and_cython_agree_on_the_columns():
    declared = re.findall(r"^    ([A-Z_]+) = (\d)", (NATIVE / "tables.pxd").read_text(), re.MULTILINE)
    assert {name: int(value) for name, value in declared} == {k: v for k, v in vars(columns).items() if k.isupper()}


@pytest.mark.parametrize("source", sorted(NATIVE.glob("*.pyx")), ids=lambda path: path.stem)
def test_stubs_name_what_the_kernels_define(source):
    module = importlib.import_module(f"dlio._native.{source.stem}")
    stub = source.with_suffix(".pyi").read_text()
    assert all(hasattr(module, name) for name in re.findall(r"^(?:def |class |(?=[A-Z]))(\w+)", stub, re.MULTILINE))
    public = r"^ *def ([a-z]\w+)"
    assert set(re.findall(public, stub, re.MULTILINE)) == set(re.findall(public, source.read_text(), re.MULTILINE))
