"""Turns the sample ids of one window into requests, and those into jobs. `stages.py` explains these terms."""

import asyncio
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dlio._native.columns import AT, BUFFER, ID, LENGTH, OFFSET, SAMPLE, Bytes, Ints, table
from dlio.formats.base import DecodeTask
from dlio.pipeline.batch import SampleTable
from dlio.pipeline.decoding import JobDecoder, JobOutput
from dlio.pipeline.epoch_context import EpochContext
from dlio.pipeline.range_reader import RangeReader
from dlio.pipeline.requests import joins_samples, request_rules
from dlio.pipeline.sizing import SAMPLE_OVERHEAD_BYTES

if TYPE_CHECKING:
    from dlio.pipeline.collective_rounds import CollectiveReader

_NO_BYTES = np.empty(0, np.uint8)


class WindowPlan(NamedTuple):
    """A window's tables, in the order of reading. `order` gives each row's place in the window, if that differs."""

    samples: Ints
    order: Ints | None
    pieces: Ints
    requests: Ints
    raw_bytes: int
    out_bytes: int
    final_bytes: int  # of the samples once they are resized, or an estimate for images that are yet to be decoded

    @property
    def held_bytes(self) -> int:
        return self.raw_bytes + self.out_bytes + self.final_bytes + SAMPLE_OVERHEAD_BYTES * len(self.samples)


class StartedWindow(NamedTuple):
    """Once its `jobs` and all earlier ones are done, `finish` returns a window's samples."""

    jobs: list[asyncio.Future[None]]
    finish: Callable[[], SampleTable]
    raw: Bytes


class Fetcher:
    """Plans windows and starts their jobs, for one key and one epoch, on the event loop's thread."""

    def __init__(
        self,
        context: EpochContext,
        range_reader: RangeReader,
        rounds: "CollectiveReader | None",
        decoder: JobDecoder,
        serials: Iterator[int],
    ) -> None:
        index = context.index
        reader = context.settings.reader
        self._index = index
        self._range_reader = range_reader
        self._pool = context.pool
        self._rounds = rounds
        self._decoder = decoder
        self._serials = serials
        self._threads = max(range_reader.engine.threads, reader.computation_threads or 1)
        self._resized_bytes = decoder.resized_bytes
        # O_DIRECT reads straight into the window's buffer only if these requests reach the engine unchanged.
        self._block = 0 if rounds or index.stream_compressed or index.by_library else context.block
        self._sorts = joins_samples(context)
        self._rules = request_rules(context, self._block, self._threads)

    def plan(self, ids: Ints) -> WindowPlan:
        index = self._index
        order = np.argsort(ids, kind="stable") if self._sorts and len(ids) > 1 else None
        samples = index.find(ids if order is None else ids[order])
        pieces = index.locate(samples)
        requests, raw_bytes = self._rules.to_requests(samples, pieces)
        return self._with_output_buffers(samples, order, pieces, requests, raw_bytes)

    def plan_within(self, lead: WindowPlan) -> WindowPlan:
        """Plan a window whose bytes the requests of another key bring."""
        samples = self._index.find(lead.samples[:, ID])
        pieces = self._index.locate(samples)
        leading = lead.pieces[np.searchsorted(lead.pieces[:, SAMPLE], pieces[:, SAMPLE])]
        pieces[:, AT] = leading[:, AT] + pieces[:, OFFSET] - leading[:, OFFSET]
        return self._with_output_buffers(samples, lead.order, pieces, table(0), 0)

    def _with_output_buffers(
        self, samples: Ints, order: Ints | None, pieces: Ints, requests: Ints, raw_bytes: int
    ) -> WindowPlan:
        out_bytes = 0
        if self._index.copies:  # Decoded copies lie in the order of delivery, so that a batch of them is one array.
            lengths = _in_window_order(samples[:, LENGTH], order)
            ends = np.cumsum(lengths)
            samples[:, AT] = ends - lengths if order is None else (ends - lengths)[order]
            out_bytes = int(ends[-1])
        final_bytes = len(samples) * self._resized_bytes
        if self._decoder.expansion:
            final_bytes = int(self._decoder.expansion * pieces[:, LENGTH].sum())
        return WindowPlan(samples, order, pieces, requests, raw_bytes, out_bytes, final_bytes)

    def _cuts(self, plan: WindowPlan) -> list[list[int]]:
        """Return the (request, piece, sample) at which each job starts, and finally those at which the last ends."""
        if not len(plan.requests):
            rows = np.unique(np.linspace(0, len(plan.samples), self._threads + 1).astype(np.int64))
            pieces = np.searchsorted(plan.pieces[:, SAMPLE], rows)
            return [[0, piece, row] for piece, row in zip(pieces.tolist(), rows.tolist(), strict=True)]
        return self._rules.to_jobs(plan.pieces, plan.requests, len(plan.samples))

    def start(self, plan: WindowPlan, ended_files: Ints, lead: StartedWindow | None = None) -> StartedWindow:
        """Start a window's jobs. Its `finish` closes `ended_files`, whose last samples are in it.

        A window from `plan_within` needs its `lead`, and reads nothing.
        """
        samples, order, pieces, requests, raw_bytes, out_bytes, final_bytes = plan
        arrival: asyncio.Future[Any] | None = None
        if lead:
            raw = lead.raw
            arrival = asyncio.gather(*lead.jobs)
        else:
            raw = self._pool.take(raw_bytes, self._block)
            arrival = self._rounds.fetch(requests, ended_files, raw) if self._rounds else None
        out = self._pool.take(out_bytes) if self._index.copies else raw
        final = self._pool.take(final_bytes) if self._resized_bytes else out
        places = np.arange(len(samples)) if self._resized_bytes and order is None else order
        serial = next(self._serials)
        samples[:, BUFFER] = serial
        buffers = {} if self._decoder.expansion else {serial: final}
        jobs = []
        for (request, piece, sample), (request_end, piece_end, sample_end) in pairwise(self._cuts(plan)):
            job = DecodeTask(samples[sample:sample_end], pieces[piece:piece_end], raw, out)
            job_requests = requests[request:request_end]
            output = None
            if self._resized_bytes and places is not None:
                output = JobOutput(buffers, serial, places[sample:sample_end], final)
            elif self._decoder.decodes_images:
                output = JobOutput(buffers, next(self._serials), None, _NO_BYTES)
            if arrival:
                jobs.append(self._range_reader.decode_after(arrival, partial(self._decoder.decode, job, output)))
            else:
                decode = partial(self._decoder.decode, job, output)
                jobs.append(self._range_reader.read_and_decode(job_requests, raw, decode))

        def finish() -> SampleTable:
            if len(ended_files) and not self._rounds:
                self._range_reader.engine.close_files(ended_files)
            return SampleTable(_in_window_order(samples, order), buffers)

        return StartedWindow(jobs, finish, raw)


def _in_window_order(rows: Ints, order: Ints | None) -> Ints:
    if order is None:
        return rows
    placed = np.empty_like(rows)
    placed[order] = rows
    return placed
