"""Turns the sample ids of one window into requests, and those into jobs. `stages.py` explains these terms."""

import asyncio
import sys
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dlio._native.buffers import resize
from dlio._native.columns import AT, BUFFER, LENGTH, Bytes, Ints
from dlio._native.ranges import to_jobs, to_requests
from dlio._native.reads import InlineDecoder
from dlio.errors import CorruptDataError
from dlio.formats.base import DecodeTask
from dlio.pipeline.batch import SampleTable
from dlio.pipeline.epoch_context import EpochContext
from dlio.pipeline.range_reader import RangeReader
from dlio.pipeline.sizing import SAMPLE_OVERHEAD_BYTES
from dlio.workload.loader_settings import resized_bytes

if TYPE_CHECKING:
    from dlio.pipeline.collective_rounds import CollectiveReader

_WIDEST_GAP_BYTES = 8 << 10  # `stream` reads through a gap between samples, such as a node of HDF5's index.
_FEW_REQUESTS_A_THREAD = 3  # In a window with no more than this, each request is a job of its own.
_ALIGNMENT = 64
_NO_BYTES = np.empty(0, np.uint8)


class WindowPlan(NamedTuple):
    """A window's tables, in the order of reading. `order` gives each row's place in the window, if that differs."""

    samples: Ints
    order: Ints | None
    pieces: Ints
    requests: Ints
    raw_bytes: int
    out_bytes: int
    resized_bytes: int

    @property
    def held_bytes(self) -> int:
        return self.raw_bytes + self.out_bytes + self.resized_bytes + SAMPLE_OVERHEAD_BYTES * len(self.samples)


class _Resizing(NamedTuple):
    """The buffer for a window's resized samples, and the place in it of each of one job's samples."""

    places: Ints
    out: Bytes


class Fetcher:
    """Plans windows and starts their jobs, for one epoch, on the event loop's thread."""

    def __init__(self, context: EpochContext, range_reader: RangeReader, rounds: "CollectiveReader | None") -> None:
        index = context.index
        reader = context.settings.reader
        sizing = context.sizing
        self._index = index
        self._range_reader = range_reader
        self._pool = context.pool
        self._rounds = rounds
        self._serial = 0
        self._threads = max(range_reader.engine.threads, reader.computation_threads or 1)
        self._resized_bytes = resized_bytes(context.settings)
        self._job_pool = context.job_pool
        self._in_one_call = range_reader.in_one_call and not rounds
        # Samples that are resized need their stored bytes only until their job ends. The few buffers of running jobs
        # stay in the CPU's cache, where those of whole windows would not.
        self._buffer_per_job = bool(self._resized_bytes and self._in_one_call and not index.copies)
        self._recipe = context.recipe if reader.verify == "content" else None
        # O_DIRECT reads straight into the window's buffer only if these requests reach the engine unchanged.
        self._block = 0 if rounds or index.stream_compressed or index.by_library else context.block
        self._streams = reader.access == "stream" and not index.stream_compressed
        self._sorts = reader.access == "stream" or index.stream_compressed
        self._longest_request_bytes = sizing.longest_request if self._sorts else 0
        self._gap_bytes = _WIDEST_GAP_BYTES if self._sorts else -1
        self._file_bytes = None if index.stream_compressed or index.by_library else index.file_bytes

    def plan(self, ids: Ints) -> WindowPlan:
        index = self._index
        order = np.argsort(ids, kind="stable") if self._sorts and len(ids) > 1 else None
        samples = index.find(ids if order is None else ids[order])
        pieces = index.locate(samples)
        out_bytes = 0
        requests, raw_bytes = to_requests(
            samples, pieces, index.counts, self._file_bytes, self._longest_request_bytes, self._gap_bytes, self._block
        )
        if index.copies:  # Decoded copies lie in the order of delivery, so that a batch of them is one array.
            lengths = _in_window_order(samples[:, LENGTH], order)
            ends = np.cumsum(lengths)
            samples[:, AT] = ends - lengths if order is None else (ends - lengths)[order]
            out_bytes = int(ends[-1])
        return WindowPlan(samples, order, pieces, requests, raw_bytes, out_bytes, len(samples) * self._resized_bytes)

    def start(
        self, plan: WindowPlan, ended_files: Ints
    ) -> tuple[list[asyncio.Future[None]], Callable[[], SampleTable]]:
        """Start a window's jobs. Return them, and a function to call once they and all earlier jobs are done.

        That function returns the window's samples, and closes `ended_files`, whose last samples are among them.
        """
        samples, order, pieces, requests, raw_bytes, out_bytes, all_resized = plan
        raw = _NO_BYTES if self._buffer_per_job else self._pool.take(raw_bytes, self._block)
        out = self._pool.take(out_bytes) if self._index.copies else raw
        final = self._pool.take(all_resized) if all_resized else out
        places = np.arange(len(samples)) if all_resized and order is None else order
        serial = self._serial + 1
        samples[:, BUFFER] = serial
        self._serial = serial
        arrival = self._rounds.fetch(requests, ended_files, raw) if self._rounds else None
        # Where a stream's files end together, equal bytes would put all their short last requests in one job. The
        # windows behind would then wait for it, fill the queue, and leave the storage idle.
        job_per_request = self._streams and 1 < self._threads < len(requests) <= _FEW_REQUESTS_A_THREAD * self._threads
        cuts = to_jobs(pieces, requests, len(samples), sys.maxsize if job_per_request else self._threads)
        jobs = []
        for (request, piece, sample), (request_end, piece_end, sample_end) in pairwise(cuts):
            job = DecodeTask(samples[sample:sample_end], pieces[piece:piece_end], raw, out)
            job_requests = requests[request:request_end]
            resizing = _Resizing(places[sample:sample_end], final) if all_resized and places is not None else None
            if self._in_one_call:
                jobs.append(self._range_reader.engine.run(partial(self._read_and_decode, job, job_requests, resizing)))
            elif arrival:
                jobs.append(self._range_reader.decode_after(arrival, partial(self._decode, job, resizing)))
            else:
                jobs.append(self._range_reader.read_and_decode(job_requests, raw, partial(self._decode, job, resizing)))

        def finish() -> SampleTable:
            if len(ended_files) and not self._rounds:
                self._range_reader.engine.close_files(ended_files)
            return SampleTable(_in_window_order(samples, order), {serial: final})

        return jobs, finish

    def _with_own_buffer(self, job: DecodeTask, requests: Ints) -> DecodeTask:
        """Return the job with a small buffer of its own, and move its requests and pieces into that."""
        alignment = max(self._block, _ALIGNMENT)
        start = int(requests[0, AT]) & -alignment
        end = int(requests[-1, AT] + requests[-1, LENGTH])
        requests[:, AT] -= start
        job.pieces[:, AT] -= start
        raw = self._job_pool.take(end + -end % alignment - start, self._block)
        return job._replace(raw=raw, out=raw)

    def _read_and_decode(self, job: DecodeTask, requests: Ints, resizing: _Resizing | None) -> None:
        if self._buffer_per_job:
            job = self._with_own_buffer(job, requests)
        decoder = None if self._recipe else self._index.decoder(job)
        self._range_reader.read_here(requests, job.raw, decoder, partial(self._decode, job, resizing, decoder))

    def _decode(self, job: DecodeTask, resizing: _Resizing | None, decoder: InlineDecoder | None = None) -> None:
        try:
            if decoder:
                decoder.finish()
            elif self._recipe:
                self._index.decode_generated(job, self._recipe)
            else:
                self._index.decode(job)
        except CorruptDataError as error:
            raise self._index.blame(job, error) from None
        if resizing:
            resize(job.out, job.samples, *resizing, self._resized_bytes)


def _in_window_order(rows: Ints, order: Ints | None) -> Ints:
    if order is None:
        return rows
    placed = np.empty_like(rows)
    placed[order] = rows
    return placed
