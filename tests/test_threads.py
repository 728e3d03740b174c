import asyncio
import queue
import threading
from concurrent.futures import CancelledError

import pytest

from dlio import threads
from dlio.errors import DlioError
from dlio.threads import ThreadPool


def nothing():
    pass


def test_each_item_is_done_once_whatever_its_value():
    items = [None, 0, *range(1, 1000)]
    done = []
    with ThreadPool(3, "test") as pool:
        pool.for_each(done.append, items, nothing)
    assert sorted(done, key=str) == sorted(items, key=str)


@pytest.mark.parametrize("kind", [ValueError, queue.Empty, KeyboardInterrupt])
def test_the_first_failure_is_raised_and_cuts_the_other_items_short(kind):
    waiting = threading.Event()
    aborted = threading.Event()
    begun = []

    def work(item):
        begun.append(item)
        if item:
            waiting.set()
            assert aborted.wait(30)
            raise DlioError("stopped")
        assert waiting.wait(30)
        raise kind

    with ThreadPool(2, "test") as pool, pytest.raises(kind):
        pool.for_each(work, range(100), nothing, aborted.set)
    assert sorted(begun) == [0, 1]


def test_a_failure_of_the_tick_stops_the_work():
    aborted = threading.Event()
    with ThreadPool(1, "test") as pool, pytest.raises(ZeroDivisionError):
        pool.for_each(aborted.wait, [30] * 100, lambda: 1 / 0, aborted.set)
    assert aborted.is_set()


def test_a_future_has_the_result_or_the_failure():
    async def on_a_loop(pool):
        await pool.run(nothing)
        await pool.run(lambda: 1 / 0)

    with ThreadPool(1, "test") as pool:
        assert pool.submit(int, "11", base=2).result() == 3
        assert isinstance(pool.submit(int, "x").exception(), ValueError)
        with pytest.raises(ZeroDivisionError):
            asyncio.run(on_a_loop(pool))


def test_closing_leaves_a_stuck_thread_behind_and_cancels_the_jobs_that_wait(monkeypatch):
    monkeypatch.setattr(threads, "STUCK_SECONDS", 0.01)
    began = threading.Event()
    released = threading.Event()
    pool = ThreadPool(1, "test")
    pool.submit(lambda: began.set() or released.wait(30))
    waiting = pool.submit(nothing)
    assert began.wait(30)
    assert not pool.close()
    with pytest.raises(CancelledError):
        pool.submit(nothing)
    released.set()
    assert isinstance(waiting.exception(30), CancelledError)
    monkeypatch.setattr(threads, "STUCK_SECONDS", 30)
    assert pool.close()


@pytest.mark.parametrize(("failure", "raised"), [(RuntimeError, DlioError), (KeyboardInterrupt, KeyboardInterrupt)])
def test_a_pool_that_cannot_start_leaves_no_thread(monkeypatch, failure, raised):
    started = []
    start_thread = threads.start_thread

    def start_two(name, target):
        if len(started) == 2:
            raise failure
        started.append(start_thread(name, target))
        return started[-1]

    monkeypatch.setattr(threads, "start_thread", start_two)
    with pytest.raises(raised):
        ThreadPool(3, "test")
    assert not any(thread.is_alive() for thread in started)
