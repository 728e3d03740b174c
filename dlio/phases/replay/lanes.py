"""Deals a trace's threads to the lanes of a replay, each of which is one thread of ours."""

import heapq
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dlio.traces.model import Events, Thread

# Threads whose calls lie closer than this may have missed each other by chance, and on slower storage would overlap.
_LEAST_PAUSE_NS = 5_000_000


def deal_lanes(events: Events, threads: Sequence[Thread]) -> tuple[NDArray[np.int32], list[int]]:
    """Return each event's lane, and each lane's rank in the trace.

    A thread takes over the lane of one that has ended. So the workers of a later epoch follow those of an earlier one
    however fast or slow the replay is, and a job that starts a thread for each file needs few lanes.
    """
    first = np.full(len(threads), np.iinfo(np.int64).max)
    last = np.full(len(threads), -1)
    np.minimum.at(first, events.thread, events.start_ns)
    np.maximum.at(last, events.thread, events.start_ns + events.duration_ns)
    lane_of_thread = np.zeros(len(threads), np.int32)
    lane_ranks: list[int] = []
    ends: dict[int, list[tuple[int, int]]] = defaultdict(list)  # a heap of each rank's lanes
    for number in np.argsort(first, kind="stable")[: (last >= 0).sum()].tolist():
        rank = threads[number].rank
        if ends[rank] and ends[rank][0][0] + _LEAST_PAUSE_NS < first[number]:
            _, lane = heapq.heappop(ends[rank])
        else:
            lane = len(lane_ranks)
            lane_ranks.append(rank)
        heapq.heappush(ends[rank], (int(last[number]), lane))
        lane_of_thread[number] = lane
    return lane_of_thread[events.thread], lane_ranks


def process_tree(threads: Sequence[Thread]) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Return each thread's process, and each process's parent within its rank, or -1."""
    numbers: dict[tuple[str, int, int], int] = {}
    processes = [numbers.setdefault((thread.host, thread.rank, thread.pid), len(numbers)) for thread in threads]
    parents = np.full(len(numbers), -1, np.int32)
    for process, thread in zip(processes, threads, strict=True):
        parents[process] = numbers.get((thread.host, thread.rank, thread.parent_pid), parents[process])
    return np.array(processes, np.int32), parents
