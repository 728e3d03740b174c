"""Writes what DFTracer would of a job, on a simulated clock, so that its times are exact."""

import json
import random
from pathlib import Path

READ_US = 100


class Rank:
    """One rank's file. Its workers read each batch so many steps before the step that takes it."""

    def __init__(self, rank=0, ranks=1, workers=2, think_us=0):
        self.path = Path(f"trace-{rank}-of-{ranks}.pfw")
        self._pid = 1000 * (rank + 1)
        self._workers = workers
        self._think_us = think_us
        self._events = []
        self.now = 10**15
        self.span("start", "dftracer", 0)

    def span(self, name, category, duration, at=None, worker=0, **arguments):
        ids = {"pid": self._pid + worker, "tid": self._pid + worker}
        times = {"ts": self.now if at is None else at, "dur": duration}
        self._events.append({"name": name, "cat": category, "ph": "X", **ids, **times, "args": arguments})

    def call(self, name, path, at=None, worker=0, **arguments):
        self.span(name, "POSIX", READ_US, at, worker, fname=path, **arguments)

    def _read_batch(self, batch, at, worker):
        for path, offset, size in batch:
            self.span("Dataset.__getitem__", "data_loader", 0, at, worker)
            if size:
                self.call("open", path, at, worker, flags=0)
                self.call("pread", path, at + READ_US, worker, offset=offset, count=size, ret=size)
            at += 2 * READ_US + self._think_us
        return at

    def epoch(self, samples, batch_size, step_us, name="_train", after_step=lambda step: None):
        """Each sample is a path, an offset and a size."""
        self.span(f"DLIOBenchmark.{name}", "dlio_benchmark", 0)
        batches = [samples[at : at + batch_size] for at in range(0, len(samples), batch_size)]
        ahead = self._workers
        ready = [self._read_batch(batch, self.now, 1 + number) for number, batch in enumerate(batches[:ahead])]
        for number in range(len(batches)):
            self.now = max(self.now, ready[number]) if ahead else self.now
            if number + ahead < len(batches):
                worker = 1 + number % ahead if ahead else 0
                ready.append(self._read_batch(batches[number + ahead], self.now, worker))
            self.now = self.now if ahead else ready[number]
            self.span("TorchFramework.compute", "ai_framework", step_us)
            self.now += step_us
            after_step(number + 1)

    def save(self, path, size):
        self.call("open", path, flags=65)
        self.call("write", path, self.now + READ_US, count=size, ret=size)
        self.now += 3 * READ_US

    def write(self):
        self.span("end", "dftracer", 0)
        self.path.write_text("[\n" + "".join(f"{json.dumps(event)}\n" for event in self._events) + "]")
        return self.path


def files(count, size, folder="/secret/train", suffix=".jpg"):
    return [(f"{folder}/patient{number}{suffix}", 0, size) for number in range(count)]


def rows(count, each, size, suffix=".h5"):
    return [(f"/secret/part{file}{suffix}", row * size, size) for file in range(count) for row in range(each)]


def shuffled(samples, seed):
    return random.Random(seed).sample(samples, len(samples))
