"""The executor that passes its calls to a worker."""

import logging
import select
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dlio._native.columns import Bytes
from dlio.cluster import Cluster
from dlio.cluster.watchdog import alert
from dlio.compute.executor import Floats, Mark, Runtime, Trainer, explanation
from dlio.compute.options import ExecutorOptions
from dlio.compute.worker.channel import Channel
from dlio.compute.worker.interpreter import interpreter_for
from dlio.compute.worker.process import WorkerProcess
from dlio.errors import DlioError, UsageError, gist
from dlio.meters.progress import log
from dlio.threads import TICK_SECONDS
from dlio.workload.keys.real_model import RealModelKeys

_SLOW_SECONDS = 60  # a call that lasts longer gets a warning
_PEER_SECONDS = 1  # in which another rank's failure becomes known here
_ERRORS = {kind.__name__: kind for kind in (UsageError, DlioError, MemoryError)}


class _Staged:
    """Stands for a batch that the worker holds."""

    def __init__(self, number: int) -> None:
        self.number = number


def _plain(options: ExecutorOptions) -> SimpleNamespace:
    """Return the options as values that any Python can unpickle."""
    plain = SimpleNamespace(**vars(options))
    plain.source = options.source._asdict()
    plain.keys = SimpleNamespace(**{name: getattr(options.keys, name) for name in RealModelKeys.declared})
    plain.cluster = (options.cluster.rank, options.cluster.hosts)
    return plain


class WorkerExecutor(Trainer, Runtime):
    """Runs the executor `name` of `module` in a worker, whose Python must have the framework's `package`."""

    def __init__(self, options: ExecutorOptions, package: str, module: str, name: str) -> None:
        self._options = options
        self._unused = deque[int]()  # the numbers of staged batches that nothing here refers to any more
        self._failure = ""  # why the worker has ended
        self._failing = threading.Lock()
        self._has_warned = False
        self._in_flight = deque[Callable[[float], None]]()
        interpreter = interpreter_for(options)
        self._title = f"the {options.framework} worker ({interpreter.python})"
        self._remedy = interpreter.remedy
        # What a user's own code prints is shown, as it is without a worker. The frameworks' own chatter is not.
        log_level = logging.INFO if options.source.kind == "function" else logging.DEBUG
        try:
            self._process = WorkerProcess(interpreter.python, interpreter.environment, log_level)
        except OSError as error:
            raise DlioError(f"{self._title} cannot start: {error.strerror}. {self._remedy}") from None
        try:
            self.python = f"{interpreter.python} ({self._call('start', package)})"
            self._process.forget_output()  # the warnings of an import that worked would pass for a failure's cause
            graph = options.source.graph() if options.source.kind == "builtin" else None
            vars(self).update(self._call("load", module, name, _plain(options), graph))
            self._process.forget_output()
        except BaseException:
            self.close()
            raise

    def _fail(self, method: str, what: str, remedy: str = "") -> DlioError:
        """End the worker, and return the error. The first one counts, since both channels notice the same end."""
        doing = "loading" if method in ("load", "prepare") else "running"
        if method == "start":
            cause = f"cannot start: it {what}. {self._remedy} "
        else:
            cause = f"{what}, while {doing} the model. {remedy}"
        with self._failing:
            if not self._failure:
                self._process.kill()
                self._failure = f"{self._title} {cause}{self._process.last_words()}"
                if method != "start" and (fatal := self._process.fatal_error()):
                    self._failure = str(explanation(self._options, doing, RuntimeError(fatal)))
        return DlioError(self._failure)

    def _wait(self, channel: Channel, method: str, check: Callable[[], None]) -> None:
        """Wait for the worker's next message. Time is counted in polls, so a job that was suspended has not hung."""
        limit = self._options.stall_seconds
        poller = select.poll()
        poller.register(channel.connection, select.POLLIN)
        waited = 0.0
        while not poller.poll(TICK_SECONDS * 1000):
            check()
            waited += TICK_SECONDS
            if not self._process.is_running:  # a child of the worker holds the channel open
                raise EOFError
            if 0 < limit <= waited:
                self._process.print_stack()
                remedy = "Raise storage.stall_timeout if it is meant to be so slow. "
                raise self._fail(method, f"has not answered for {limit:g} s", remedy)
            if waited > _SLOW_SECONDS and not self._has_warned:
                self._has_warned = True
                alert(f"Rank {self._options.cluster.rank} has waited {_SLOW_SECONDS} s for {self._title}.")

    def _exchange(self, channel: Channel, check: Callable[[], None], method: str, *arguments: Any) -> Any:
        """Make a call, do what the worker asks of the other ranks meanwhile, and return its answer."""
        if self._failure:
            check()
            raise DlioError(self._failure)
        try:
            channel.send(method, *arguments)
            while True:
                self._wait(channel, method, check)
                kind, *rest = channel.receive()
                if kind != "asks":
                    break
                channel.send(getattr(self._options.cluster, rest[0])(*rest[1:]))
        except (EOFError, ConnectionError):
            check()  # the other thread may have ended the worker, because the run has failed
            raise self._fail(method, self._process.how_it_ended()) from None
        except BaseException:  # such as Ctrl-C. The answer is still to come, so the channel cannot be used again.
            self._fail(method, "was stopped")
            raise
        if kind == "returned":
            return rest[0]
        raise self._error(method, *rest)

    def _error(self, method: str, class_name: str, message: str, traceback: str) -> Exception:
        """Return the exception that stands for one in the worker."""
        log.debug("In %s: %s", self._title, traceback)
        if method == "start":
            return self._fail(method, f"raised {class_name}: {gist(Exception(message))}")
        if class_name in _ERRORS:
            return _ERRORS[class_name](message)
        if method == "train" and self._options.cluster.size > 1:
            # If another rank's worker has died, this error is only the broken connection to it.
            time.sleep(_PEER_SECONDS)
        return RuntimeError(message or class_name)

    def _call(self, method: str, *arguments: Any) -> Any:
        return self._exchange(self._process.steps, self._options.cluster.check, method, *arguments)

    def prepare(self, batch: int) -> None:
        self._call("prepare", batch)

    def host_buffer(self, samples: int, sample_bytes: int) -> Bytes:
        return self._process.staging.array((samples, sample_bytes), np.uint8)

    def stage(self, data: Bytes) -> _Staged:
        unused = [self._unused.popleft() for _ in range(len(self._unused))]
        staging = self._process.staging
        if staging.holds(data):
            # This may be the staging thread, and MPI's own `check` is only for the main one.
            number = self._exchange(staging, lambda: Cluster.check(self._options.cluster), "stage", data, unused)
        else:
            number = self._call("stage", data, unused)
        staged = _Staged(number)
        weakref.finalize(staged, self._unused.append, number)
        return staged

    def infer(self, staged: _Staged) -> None:
        self._call("infer", staged.number)

    def _note_ended(self, latencies: list[float]) -> None:
        for seconds in latencies:
            self._in_flight.popleft()(seconds)

    def submit(self, staged: _Staged, done: Callable[[float], None]) -> None:
        self._in_flight.append(done)
        self._note_ended(self._call("submit", staged.number))

    def drain(self) -> None:
        self._note_ended(self._call("drain"))

    def train(self, staged: _Staged, weight: float = 1) -> float:
        loss: float = self._call("train", staged.number, weight)
        return loss

    def rehearse(self, staged: _Staged) -> None:
        self._call("rehearse", staged.number)

    def outputs(self, inputs: Floats) -> list[Floats]:
        return [output.copy() for output in self._call("outputs", inputs)]

    def weights(self) -> Iterator[NDArray[Any]]:
        values = self._call("next_weights", True)
        while values is not None:
            yield values.copy()
            values = self._call("next_weights", False)

    @contextmanager
    def _block(self, method: str, argument: Any) -> Iterator[None]:
        self._call(method, argument)
        try:
            yield
        finally:
            if not self._failure:
                self._call("leave")

    @contextmanager
    def profiled(self, folder: str) -> Iterator[Mark]:
        with self._block("enter_profile", folder):
            yield lambda number: self._block("enter_step", number)

    def close(self) -> None:
        self._process.close()
