"""Mooncake traces: a line of JSON for each request, with the ids of its prompt's blocks."""

import codecs
import gzip
import io
import json
import zlib
from array import array
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import count
from typing import IO

import numpy as np
from numpy.typing import NDArray

from dlio._native.lru import LruIndex
from dlio.errors import UsageError, failed, gist

_LONGEST_LINE = 16 << 20
_MOST_TOKENS = 10**9
_LATEST_MILLISECONDS = 1e15
_LINES_BETWEEN_CHECKS = 4096
_EXAMPLE = '{"timestamp": 0, "input_length": 700, "output_length": 20, "hash_ids": [0, 1]}'


@dataclass
class RequestTrace:
    """The requests in the file's order, as columns. Request `n` has the ids from `starts[n]` to `starts[n + 1]`."""

    milliseconds: "array[float]" = field(default_factory=lambda: array("d"))
    input_tokens: "array[int]" = field(default_factory=lambda: array("q"))
    output_tokens: "array[int]" = field(default_factory=lambda: array("q"))
    starts: "array[int]" = field(default_factory=lambda: array("q", [0]))
    ids: "array[int]" = field(default_factory=lambda: array("Q"))

    def __len__(self) -> int:
        return len(self.milliseconds)

    def ids_of(self, request: int) -> NDArray[np.uint64]:
        return np.frombuffer(self.ids, np.uint64)[self.starts[request] : self.starts[request + 1]]

    def arrival_seconds(self, speed: float) -> NDArray[np.float64]:
        """Return when each request is due, counted from the first. At speed 0, all are due at once."""
        times = np.array(self.milliseconds)
        return (times - times.min()) / 1000 / speed if speed else np.zeros_like(times)

    def mismatched_requests(self, block_tokens: int) -> int:
        """Return how many requests have another number of ids than their tokens make blocks."""
        tokens = np.array(self.input_tokens)
        ids = np.diff(self.starts)
        return int(((ids < tokens // block_tokens) | (ids > -(-tokens // block_tokens))).sum())

    def routed(self, ranks: int) -> NDArray[np.int64]:
        """Return the rank of each request, as a cache-aware router chooses it.

        That is the rank which has seen the longest prefix, if that is over half of the prompt, and else the idlest.
        """
        chosen = np.zeros(len(self), np.int64)
        if ranks == 1:
            return chosen
        _, blocks = np.unique(np.frombuffer(self.ids, np.uint64), return_inverse=True)
        holders = np.full(len(blocks), -1, np.int32)
        loads = np.zeros(ranks, np.int64)
        for request in range(len(self)):
            own = blocks[self.starts[request] : self.starts[request + 1]]
            seen = int(np.append(holders[own], -1).argmin())
            rank = holders[own[seen - 1]] if 2 * seen > len(own) else loads.argmin()
            holders[own] = rank
            loads[rank] += len(own) + 1
            chosen[request] = rank
        return chosen

    def hits_and_writes(self, requests: NDArray[np.int64], room_blocks: int) -> tuple[int, int]:
        """Return the blocks that these requests find, and those that they write, if they are served one at a time."""
        index = LruIndex(room_blocks)
        hits = 0
        writes = 0
        for request in requests:
            ids = self.ids_of(request).tolist()
            hits += index.prefix(ids)
            writes += len(index.insert(ids, 1)[0])
        return hits, writes


def _number(request: dict[str, object], name: str, most: float, kinds: tuple[type, ...]) -> float:
    if name not in request:
        raise ValueError(f"it has no {name}")
    value = request[name]
    if not isinstance(value, int | float) or type(value) not in kinds or not 0 <= value <= most:
        raise ValueError(f"its {name} should be a {'' if float in kinds else 'whole '}number from 0 to {most:,.0f}")
    return value


def _add(trace: RequestTrace, line: str) -> None:
    """Add a line's request, or raise a ValueError that says what is wrong with it."""
    if len(line) > _LONGEST_LINE:
        raise ValueError(f"it is longer than {_LONGEST_LINE:,} characters")
    try:
        request = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON from column {error.pos + 1} on ({error.msg})") from None
    except RecursionError:
        request = None
    if not isinstance(request, dict):
        raise ValueError("it is not a JSON object")
    trace.milliseconds.append(_number(request, "timestamp", _LATEST_MILLISECONDS, (int, float)))
    trace.input_tokens.append(int(_number(request, "input_length", _MOST_TOKENS, (int,))))
    trace.output_tokens.append(int(_number(request, "output_length", _MOST_TOKENS, (int,))))
    ids = request.get("hash_ids")
    if not isinstance(ids, list) or not all(type(each) is int and -(2**63) <= each < 2**64 for each in ids):
        raise ValueError("its hash_ids should be a list of whole numbers of up to 64 bits")
    trace.ids.extend(each % 2**64 for each in ids)
    trace.starts.append(len(trace.ids))


def _text(file: io.BufferedReader, stack: ExitStack) -> IO[str]:
    """Open the text as a stream, since a trace may be far larger than its columns."""
    stream = stack.enter_context(gzip.GzipFile(fileobj=file)) if file.peek(2)[:2] == b"\x1f\x8b" else file
    is_wide = stream.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return stack.enter_context(io.TextIOWrapper(stream, "utf-16" if is_wide else "utf-8-sig", errors="replace"))


def _lines(path: str) -> Iterator[tuple[int, str]]:
    number = 1
    try:
        with open(path, "rb") as file, ExitStack() as stack:
            text = _text(file, stack)
            for number in count(1):
                if not (line := text.readline(_LONGEST_LINE + 1)):
                    return
                yield number, line
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UsageError(
            f"{path} is damaged at line {number}, in its gzip stream: {gist(error)}. Copy it again."
        ) from None
    except OSError as error:
        raise UsageError(f"{failed('read', path, error)} Check kv_cache.trace.") from None


def read_trace(path: str, check: Callable[[], None] = lambda: None) -> RequestTrace:
    """Read a whole trace, or name its first damaged line. `check` is called now and then, and may raise."""
    trace = RequestTrace()
    for number, line in _lines(path):
        if not number % _LINES_BETWEEN_CHECKS:
            check()
        if line := line.removeprefix("\ufeff").rstrip():  # Joined files may each begin with a byte order mark.
            try:
                _add(trace, line)
            except ValueError as error:
                raise UsageError(
                    f"{path} is damaged at line {number}: {error}. A request looks like {_EXAMPLE}."
                ) from None
    if not trace:
        raise UsageError(f"{path} has no requests. A trace has a line for each, such as {_EXAMPLE}.")
    return trace
