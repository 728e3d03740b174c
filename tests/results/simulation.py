"""Runs a real job on a simulated clock. Ranks are threads, and only steps, a link and checkpoints take time."""

import random
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np

from dlio.cluster import Cluster
from dlio.compat.dlio_benchmark.result_summary import companions
from dlio.meters.busy_clock import BusyClock
from dlio.meters.checkpoints import TransferStats
from dlio.meters.progress import SILENT
from dlio.meters.tally import Totals
from dlio.pipeline.pipeline import Pipeline
from dlio.runner import Runner


@dataclass(frozen=True)
class World:
    ranks: int
    link_bytes_per_second: float  # of each rank
    queue_batches: int
    checkpoint_seconds: float
    most_late_seconds: float


class Clock(threading.local):
    now = 0.0


class ThreadRank(Cluster):
    def __init__(self, rank, slots, barrier, clock):
        self.rank = rank
        self.size = len(slots)
        self.hosts = ("host",) * self.size
        self._slots = slots
        self._barrier = barrier
        self._clock = clock
        super().__init__()

    def gather(self, value):
        self._slots[self.rank] = (value, self._clock.now)
        self._barrier.wait()
        values, times = zip(*self._slots, strict=True)
        self._barrier.wait()
        self._clock.now = max(times)
        return list(values)

    def sync(self, figure=0):
        return max(self.gather(figure))

    def first(self, work):
        return self.gather(work() if self.rank == 0 else None)[0]

    def reduce(self, values, operation):
        values[...] = {"SUM": np.add, "BXOR": np.bitwise_xor}[operation].reduce(self.gather(values.copy()))


class Link(BusyClock):
    """Reads one sample after another, and plays their starts and ends to the real clock as their time comes."""

    def __init__(self, sample_seconds):
        super().__init__()
        self._sample_seconds = sample_seconds
        self._events = deque()
        self.arrivals = []

    def read_up_to(self, samples, now):
        while len(self.arrivals) < samples:
            start = max([now, *self.arrivals[-1:]])
            self.arrivals.append(start + self._sample_seconds)
            self._events += [(start, self.begin), (self.arrivals[-1], self.end)]

    def play(self, now):
        while self._events and self._events[0][0] <= now:
            time, event = self._events.popleft()
            event(time)

    def seconds_at(self, now):
        self.play(now)
        return super().seconds_at(now)

    def end(self, now):
        self._state = (BusyClock.seconds_at(self, now), None)
        self._under_way = 0


class SimulatedEpoch:
    """The batches and the bytes of a real epoch, which arrive over the link through a queue and a shuffle buffer."""

    failure = None
    shows_requests = True
    requests_so_far = Totals

    def __init__(self, real, settings, world, clock):
        real.start()
        self._batches = deque(iter(real.take, None))
        real.close()
        self.batches = real.batches
        self.steps = real.steps
        self.samples_dropped = real.samples_dropped
        self.prefetched = []
        reader = settings.reader
        self._buffered = reader.shuffle_size if reader.access == "stream" and reader.sample_shuffle != "off" else 0
        self._ahead = self._buffered + world.queue_batches * reader.batch_size
        self._samples = real.samples
        self._taken = 0
        self._clock = clock
        self._link = Link(real.reading.bytes_read / max(real.samples, 1) / world.link_bytes_per_second)
        self.reading = replace(real.reading, loading=self._link)

    def start(self):
        self._link.read_up_to(min(self._taken + self._ahead, self._samples), self._clock.now)

    def take(self, check):
        if not self._batches:
            self._link.play(self._clock.now)
            return None
        batch = self._batches.popleft()
        self._taken += len(batch)
        arrival = self._link.arrivals[min(self._taken + self._buffered, self._samples) - 1]
        self._clock.now = max(self._clock.now, arrival)
        self.start()
        return batch

    def probe(self):
        return []

    def close(self, abort=False):
        pass


def simulate(monkeypatch, workload, world):
    """Return the result, and the simulated time that the run took."""
    clock = Clock()
    real_epoch = Pipeline.epoch
    slots = [None] * world.ranks
    barrier = threading.Barrier(world.ranks, timeout=60)

    class Waiter:
        def __init__(self, busy, usual_seconds, check):
            self._usual_seconds = usual_seconds
            self._random = random.Random(clock.rank)

        def wait(self, seconds):
            clock.now += seconds + self._random.random() * world.most_late_seconds

        def step(self, batches):
            self.wait(self._usual_seconds)
            return self._usual_seconds

    def write(checkpointer, epoch, step):
        seconds = world.checkpoint_seconds / (1 + clock.rank)
        clock.now += seconds
        checkpointer._stats.writes.append(TransferStats(f"{epoch}-{step}", 1, seconds))

    def epoch(pipeline, number, trace):
        return SimulatedEpoch(real_epoch(pipeline, number, trace), pipeline._settings, world, clock)

    def run_rank(rank):
        clock.rank = rank
        try:
            job = Runner(workload, ThreadRank(rank, slots, barrier, clock), SILENT, companions=companions)
            return job.execute().to_json(), clock.now
        except BaseException:
            barrier.abort()
            raise

    with monkeypatch.context() as patch, ThreadPoolExecutor(world.ranks) as pool:
        patch.setattr("dlio.phases.train.loop.perf_counter", lambda: clock.now)
        patch.setattr("dlio.phases.train.loop.TimelineRecorder.following", lambda *_, **__: nullcontext(lambda: None))
        patch.setattr("dlio.compute.emulated.Waiter", Waiter)
        patch.setattr("dlio.phases.checkpoint.checkpointer.Checkpointer.write", write)
        patch.setattr(Pipeline, "epoch", epoch)
        return next(iter(list(pool.map(run_rank, range(world.ranks)))))
