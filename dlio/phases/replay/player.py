"""One rank's timed part: its lanes play the script, while the main thread watches and talks to the other ranks."""

import errno
import mmap
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

import numpy as np

from dlio._native.columns import Bytes
from dlio._native.paths import ListedPaths
from dlio._native.replay import Lane, Stage, op_names
from dlio.errors import DlioError, failed
from dlio.meters.replay import Moment, ReplayStats
from dlio.meters.stats import device_bytes_read, merge, peak_rss_bytes
from dlio.meters.tally import Totals
from dlio.meters.timeline import MOST_INTERVALS, SILENT_SECONDS
from dlio.meters.writes import WriteStats
from dlio.phases.base import RunContext
from dlio.phases.replay.checks import largest_by_lane
from dlio.phases.replay.eviction import evicting_reads
from dlio.phases.replay.script import EVICTS, FLAGS, Script
from dlio.threads import TICK_SECONDS, ThreadPool
from dlio.traces.model import Op

_EXCHANGE_SECONDS = 0.001  # how often the ranks tell each other their progress, if one has to wait for another


def _buffer(size: int, filled: int) -> Bytes:
    """A mapping is aligned for O_DIRECT. The part that will be used is touched now, off the clock."""
    buffer = np.frombuffer(mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE), np.uint8)
    buffer[: filled : mmap.PAGESIZE] = 1
    return buffer


def _outcome_text(op: int, outcome: int) -> str:
    if outcome < 0:
        return os.strerror(-outcome)
    return f"{outcome:,} bytes" if op in (Op.READ, Op.WRITE) else "success"


class Player:
    """Every rank makes one, and plays once. The files must be there."""

    def __init__(self, run: RunContext, script: Script, folder: str) -> None:
        cluster = run.cluster
        self._run = run
        self._script = script
        self._folder = folder
        self._is_mine = script.lane_ranks % cluster.size == cluster.rank
        self._paths = ListedPaths(script.paths)
        self._lanes: list[Lane] = []
        self._running: set[Lane] = set()
        self._finished: SimpleQueue[Lane] = SimpleQueue()
        self._pause_seconds = _EXCHANGE_SECONDS if script.waits_across(cluster.size) else TICK_SECONDS
        self._interval_seconds = TICK_SECONDS
        self._stats = ReplayStats(moments=[Moment(0, 0, 0, 0)])
        self._began_ns = 0

    def _mark_evictions(self) -> None:
        """The ranks of a host share its page cache."""
        script = self._script
        cluster = self._run.cluster
        hosts = np.array(cluster.hosts)
        is_local = hosts[script.lane_ranks % cluster.size] == hosts[cluster.rank]
        script.marks[evicting_reads(script.events, is_local[script.lane])] |= EVICTS

    def _make_lanes(self, stage: Stage) -> None:
        script = self._script
        order = np.argsort(script.lane, kind="stable")
        bounds = np.cumsum([0, *np.bincount(script.lane)])
        requested = largest_by_lane(script, script.events.requested)
        filled = largest_by_lane(script, script.events.result.astype(np.int64))
        trace = self._run.trace()
        for number in np.flatnonzero(self._is_mine).tolist():
            events = order[bounds[number] : bounds[number + 1]]
            lane = Lane(stage, events, _buffer(int(requested[number]), int(filled[number])))
            lane.meter.track = trace.track(f"replay-{number}", self._paths) if trace else None
            self._lanes.append(lane)

    def _call(self, event: int) -> str:
        events = self._script.events
        return f"the {op_names()[events.op[event]]} of {self._folder}/{self._script.paths[events.file[event]]}"

    def _failure(self, lane: Lane) -> DlioError:
        text = f"{self._call(lane.event)} failed: {os.strerror(lane.error)}."
        handle = self._script.handle_of[lane.event]
        if lane.error == errno.EINVAL and handle >= 0 and self._script.handles[handle, FLAGS] & os.O_DIRECT:
            text += " The job used O_DIRECT, which this storage refuses for that call. Set replay.odirect=false."
        return DlioError(text)

    def _calls_under_way(self) -> Iterator[tuple[float, Callable[[], str]]]:
        for lane in self._lanes:
            if seconds := lane.meter.waiting()[1]:
                yield seconds, partial(self._call, lane.event)

    def _totals(self) -> Totals:
        lanes = self._lanes
        writes = WriteStats(merge(lane.writes for lane in lanes), bytes_written=sum(one.bytes_written for one in lanes))
        return Totals.of(
            (lane.meter for lane in lanes), writes, metadata_calls=sum(lane.metadata.count for lane in lanes)
        )

    def _note_moment(self, seconds: float, lanes: set[Lane]) -> None:
        moments = self._stats.moments
        read = sum(lane.meter.bytes_read for lane in self._lanes)
        written = sum(lane.bytes_written for lane in self._lanes)
        behind_ns = max((lane.behind_ns for lane in lanes), default=0)
        moments.append(Moment(seconds, read, written, behind_ns / 1e9))
        if len(moments) > 2 * MOST_INTERVALS:
            del moments[1::2]
            self._interval_seconds *= 2

    def _take_finished(self, seconds: float) -> None:
        """Wait so long, or until this rank's last lane has ended."""
        deadline = time.monotonic() + seconds
        if not self._running:
            time.sleep(seconds)
        with suppress(Empty):
            while self._running:
                lane = self._finished.get(timeout=max(0, deadline - time.monotonic()))
                self._running.remove(lane)
                if lane.error:
                    raise self._failure(lane)

    def _watch(self, stage: Stage, show: Callable[[int], None]) -> None:
        """Go on until the lanes of all ranks have ended."""
        cluster = self._run.cluster
        others = np.flatnonzero(~self._is_mine)
        seconds = 0.0
        while True:
            self._take_finished(self._pause_seconds)
            cluster.check()
            before = seconds
            seconds = (time.monotonic_ns() - self._began_ns) / 1e9
            if seconds - before > SILENT_SECONDS:  # The process did not run, perhaps in the middle of a call.
                self._stats.late_seconds += seconds - before
            if self._running and seconds - self._stats.moments[-1].seconds >= self._interval_seconds:
                self._note_moment(seconds, self._running)
            counts = [len(self._running), sum(lane.done for lane in self._lanes)]
            news = np.concatenate([stage.lanes_progress() * self._is_mine, counts])
            cluster.reduce(news, "SUM")
            stage.note_progress(others, news)
            running, done = news[-2:].tolist()
            show(done)
            if not running:
                return

    def _play_lane(self, lane: Lane) -> None:
        try:
            lane.run()
        finally:
            self._finished.put(lane)

    def _play(self, stage: Stage, pool: ThreadPool) -> None:
        run = self._run
        with (
            run.progress.task("Replaying", len(self._script.events), "calls") as show,
            run.tally.counting(self._totals),
            run.cluster.watchdog.watching(self._calls_under_way),
        ):
            run.timer.start()
            device_before = device_bytes_read()
            cpu_before = time.process_time()
            self._running = set(self._lanes)
            self._began_ns = stage.begin()
            try:
                for lane in self._lanes:
                    pool.submit(self._play_lane, lane)
                self._watch(stage, show)
            finally:
                stage.stop()
                self._stats.cpu_seconds = time.process_time() - cpu_before
                if device_before is not None:
                    self._stats.device_bytes_read = (device_bytes_read() or 0) - device_before

    def play(self) -> None:
        """Every rank calls this."""
        run = self._run
        if run.workload.replay.cache == "evict":
            self._mark_evictions()
        try:
            descriptor = os.open(self._folder, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW)
        except OSError as error:
            raise failed("open", self._folder, error) from None
        # The initial files have the seed as their key, so that no write repeats their bytes.
        key = (run.workload.train.seed + 1) % 2**64
        stage = Stage(self._script, self._paths, descriptor, run.workload.replay.speed, key)
        pool = ThreadPool(0, "replay")
        try:
            self._make_lanes(stage)
            pool.grow(len(self._lanes))
            self._play(stage, pool)
        finally:
            if pool.close():  # A lane that is stuck may yet use the descriptors.
                stage.close()
                os.close(descriptor)
        run.tally.add(Totals.of(clock_seconds=run.cluster.sync(self._seconds())))

    def _seconds(self) -> float:
        return max(0, max(lane.ended_ns for lane in self._lanes) - self._began_ns) / 1e9

    def _first_difference(self) -> str | None:
        lane = min((lane for lane in self._lanes if lane.differed), key=lambda lane: lane.first_differed, default=None)
        if not lane:
            return None
        events = self._script.events
        event = lane.first_differed
        ours, theirs = (_outcome_text(events.op[event], one) for one in (lane.first_outcome, int(events.result[event])))
        return f'{self._call(event)} gave "{ours}", and the job\'s gave "{theirs}"'

    def stats(self) -> ReplayStats | None:
        """Return what was counted, or None if the replay never began."""
        if not self._began_ns:
            return None
        lanes = self._lanes
        stats = self._stats
        stats.seconds = self._seconds()
        stats.moments = [moment for moment in stats.moments if moment.seconds < stats.seconds] or stats.moments[:1]
        self._note_moment(stats.seconds, {max(lanes, key=lambda lane: lane.ended_ns)})
        stats.bytes_read = stats.moments[-1].bytes_read
        stats.bytes_written = stats.moments[-1].bytes_written
        stats.calls = sum(lane.done - lane.skipped for lane in lanes)
        stats.opens = merge(lane.meter.opens for lane in lanes)
        stats.reads = merge(lane.meter.reads for lane in lanes)
        stats.writes = merge(lane.writes for lane in lanes)
        stats.syncs = merge(lane.syncs for lane in lanes)
        stats.metadata = merge(lane.metadata for lane in lanes)
        stats.behind = merge(lane.behind for lane in lanes)
        stats.waited_seconds = sum(lane.waited_ns for lane in lanes) / 1e9
        stats.evict_seconds = sum(lane.evicting_ns for lane in lanes) / 1e9
        stats.late_seconds = max(stats.late_seconds, *(lane.late_ns / 1e9 for lane in lanes))
        stats.differed = sum(lane.differed for lane in lanes)
        stats.first_difference = self._first_difference()
        stats.skipped = sum(lane.skipped for lane in lanes)
        stats.peak_rss_bytes = peak_rss_bytes()
        return stats
