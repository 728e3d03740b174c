"""The worker's side: it holds the real executor, and answers each of dlio's calls.

A call is a method's name and its arguments. The answer is ("returned", value), or ("raised", class name, message,
traceback). Before it answers, the worker may send ("asks", method, *arguments), to have dlio call the other ranks.
"""

from __future__ import annotations

import faulthandler
import importlib
import itertools
import os
import platform
import signal
import sys
import threading
import traceback
from collections import deque
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from dlio.compute.executor import Executor
from dlio.compute.worker.channel import Channel

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from dlio._native.columns import Bytes
    from dlio.compute.executor import Floats
    from dlio.models.graph import Graph

STACK_SIGNAL = signal.SIGUSR1  # makes the worker print where it is
# What dlio needs to know of an executor.
DESCRIPTION = ("version", "build", "parameters", "input_shape", "fixed_batch", "device_name", "has_profiler")


class _Cluster:
    """The part of `Cluster` that executors use. dlio makes the calls, since only it has MPI."""

    def __init__(self, channel: Channel, rank: int, hosts: tuple[str, ...]) -> None:
        self._channel = channel
        self.rank = rank
        self.hosts = hosts
        self.size = len(hosts)

    def _ask(self, method: str, *arguments: Any) -> Any:
        self._channel.send("asks", method, *arguments)
        (answer,) = self._channel.receive()
        return answer

    def sync(self) -> None:
        self._ask("sync")

    def gather(self, value: Any) -> Any:
        return self._ask("gather", value)

    def reduction_buffer(self, count: int) -> Floats:
        return self._channel.array((count,), np.float32)

    def reduce(self, values: Floats, operation: str) -> None:
        assert self._channel.holds(values)
        self._ask("reduce", values, operation)


class _Server:
    """The calls that dlio can make. A staged batch stays here, and dlio knows it by a number."""

    def __init__(self, steps: Channel) -> None:
        self._steps = steps
        self._staged: dict[int, Any] = {}
        self._numbers = itertools.count()
        self._copies_to_pinned = False
        self._pinned: Bytes | None = None
        self._staging = threading.Lock()
        self._weights: Iterator[NDArray[Any]] = iter(())
        self._latencies: deque[float] = deque()
        self._blocks: list[Any] = []  # the profiler's contexts that are open
        self.executor: Any = None

    def start(self, package: str) -> str:
        """Import the framework, and return the version of Python."""
        if not hasattr(np.random, "default_rng"):
            raise ImportError(f"its NumPy is {np.__version__}, and 1.17 or later is needed")
        importlib.import_module(package)
        return platform.python_version()

    def load(self, module: str, name: str, options: Any, graph: Graph | None) -> dict[str, Any]:
        """Make the executor. `options` has the fields of `ExecutorOptions`, as plain values."""
        options.source = SimpleNamespace(graph=lambda: graph, **options.source)
        options.cluster = _Cluster(self._steps, *options.cluster)
        self.executor = getattr(importlib.import_module(module), name)(options)
        has_own_buffer = type(self.executor).host_buffer is not Executor.host_buffer
        self._copies_to_pinned = options.pins and options.device != "cpu" and has_own_buffer
        return {field: getattr(self.executor, field) for field in DESCRIPTION}

    def prepare(self, batch: int) -> None:
        self.executor.prepare(batch)

    def stage(self, data: Bytes, unused: Sequence[int]) -> int:
        """Stage a batch, and drop those that dlio no longer holds."""
        with self._staging:
            for number in unused:
                del self._staged[number]
            if self._copies_to_pinned:
                if self._pinned is None or len(self._pinned) < len(data):
                    self._pinned = self.executor.host_buffer(*data.shape)
                self._pinned[: len(data)] = data
                data = self._pinned[: len(data)]
            number = next(self._numbers)
            self._staged[number] = self.executor.stage(data)
            return number

    def infer(self, number: int) -> None:
        self.executor.infer(self._staged[number])

    def _take_latencies(self) -> list[float]:
        return [self._latencies.popleft() for _ in range(len(self._latencies))]

    def submit(self, number: int) -> list[float]:
        """Start a request, and return the seconds of those that have ended. They end in the order of their start."""
        self.executor.submit(self._staged[number], self._latencies.append)
        return self._take_latencies()

    def drain(self) -> list[float]:
        self.executor.drain()
        return self._take_latencies()

    def train(self, number: int, weight: float) -> float:
        return float(self.executor.train(self._staged[number], weight))

    def rehearse(self, number: int) -> None:
        self.executor.rehearse(self._staged[number])

    def outputs(self, inputs: Floats) -> list[Floats]:
        return list(self.executor.outputs(inputs.copy()))

    def next_weights(self, from_start: bool) -> NDArray[Any] | None:
        if from_start:
            self._weights = self.executor.weights()
        return next(self._weights, None)

    def enter_profile(self, folder: str) -> None:
        self._mark = self._enter(self.executor.profiled(folder))

    def enter_step(self, number: int) -> None:
        self._enter(self._mark(number))

    def _enter(self, block: Any) -> Any:
        self._blocks.append(block)
        return block.__enter__()

    def leave(self) -> None:
        self._blocks.pop().__exit__(None, None, None)


def _answer_calls(server: _Server, channel: Channel) -> None:
    """Answer until dlio closes the channel."""
    while True:
        try:
            method, *arguments = channel.receive()
        except (EOFError, ConnectionError):
            return
        try:
            channel.send("returned", getattr(server, method)(*arguments))
        except Exception as error:
            channel.send("raised", type(error).__name__, str(error), traceback.format_exc())


def serve(descriptors: Sequence[int]) -> None:
    """Answer on two channels, so that a batch can be staged while a step runs."""
    faulthandler.enable(all_threads=False)
    faulthandler.register(STACK_SIGNAL, all_threads=False)
    for descriptor in descriptors:  # a program that a user's model starts must not keep the channels open
        os.set_inheritable(descriptor, False)
    steps = Channel(*descriptors[:2])
    staging = Channel(*descriptors[2:])
    server = _Server(steps)
    threading.Thread(target=_answer_calls, args=(server, staging), daemon=True).start()
    _answer_calls(server, steps)
    if server.executor:
        server.executor.close()
    sys.stdout.flush()
    os._exit(0)  # an orderly exit takes a second in PyTorch, and may crash in the older frameworks
