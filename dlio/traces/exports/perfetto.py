"""A job's trace in Chrome's trace format, which Perfetto opens."""

import functools
import json
from collections.abc import Iterator

import numpy as np

from dlio.traces.model import UNKNOWN, Events, JobTrace, Op, Role

_BLOCK_EVENTS = 1 << 14
_RANGED = (Op.READ, Op.WRITE, Op.ALLOCATE, Op.MMAP, Op.ADVISE)
_NAMES = {op: op.name.lower() for op in Op} | {Op.EPOCH: "start epoch", Op.WAIT: "wait for batch"}


def _text(name: str) -> str:
    """Quote a name, which need not be UTF-8."""
    return json.dumps(name.encode(errors="surrogateescape").decode(errors="replace"))


def _loop_tracks(trace: JobTrace) -> dict[tuple[int, int], int]:
    """Number a track for each loader of each thread. Steps of two loaders overlap, which one track cannot show."""
    loop = trace.events[trace.events.op >= Op.EPOCH]
    pairs = dict.fromkeys(zip(loop.thread.tolist(), loop.offset.tolist(), strict=True))
    return {pair: len(trace.threads) + number + 1 for number, pair in enumerate(pairs)}


def perfetto_lines(trace: JobTrace, events: Events) -> Iterator[str]:
    """Yield the text in pieces. Ids are numbered afresh, since hosts may share theirs."""
    processes: dict[tuple[str, int], int] = {}
    pids = [processes.setdefault((thread.host, thread.pid), len(processes) + 1) for thread in trace.threads]
    tracks = _loop_tracks(trace)
    first_tid = len(processes)  # Perfetto takes a thread whose id is a process's for that one's main thread.

    def note(kind: str, thread: int, track: int, name: str) -> str:
        ids = f'"pid":{pids[thread]},"tid":{first_tid + track}'
        return f'{{"name":"{kind}","ph":"M",{ids},"args":{{"name":{_text(name)}}}}}'

    @functools.lru_cache(1 << 16)
    def path(file: int) -> str:
        return _text(trace.files.paths[file])

    notes = []
    named = set()
    for number in np.unique(events.thread).tolist():
        thread = trace.threads[number]
        if pids[number] not in named:
            named.add(pids[number])
            name = f"rank {thread.rank}, pid {thread.pid} on {thread.host}"
            notes.append(note("process_name", number, number + 1, name))
        notes.append(note("thread_name", number, number + 1, f"thread {thread.tid}"))
    notes += [note("thread_name", thread, track, f"loader {loader}") for (thread, loader), track in tracks.items()]
    yield "[" + ",\n".join(notes)
    roles = [role.name.lower() for role in Role]
    for first in range(0, len(events), _BLOCK_EVENTS):
        lines = []
        block = events[first : first + _BLOCK_EVENTS]
        for start, duration, op, thread_number, file, offset, requested, result in block.rows():
            if file == UNKNOWN:
                category = "loop"
                track = tracks[thread_number, offset]
                arguments = f'"samples":{requested}' if op != Op.EPOCH else ""
            else:
                category = roles[trace.files.role[file]]
                track = thread_number + 1
                arguments = f'"file":{path(file)},"result":{result}'
                if op in _RANGED:
                    arguments += f',"offset":{offset},"size":{requested}'
                elif op == Op.RENAME:
                    arguments += f',"to":{path(offset)}'
            if op == Op.LIST:  # Its time is a sum, and need not enclose the calls that came between its own.
                arguments += f',"microseconds":{duration / 1000:.3f}'
                duration = 0
            ids = f'"pid":{pids[thread_number]},"tid":{first_tid + track}'
            times = f'"ts":{start / 1000:.3f},"dur":{duration / 1000:.3f}'
            kind = f'"name":"{_NAMES[op]}","cat":"{category}","ph":"X"'
            lines.append(f',\n{{{kind},{ids},{times},"args":{{{arguments}}}}}')
        yield "".join(lines)
    yield "\n]\n"
