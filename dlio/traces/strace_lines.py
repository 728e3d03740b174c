"""Turns strace's output into whole calls, in the order in which they returned."""

import heapq
import re
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from dlio.errors import UsageError
from dlio.traces.text_lines import TextLines

USUAL_COMMAND = "`strace -f -ttt -T -y -o FILE COMMAND`"
# These stand in place of a call's name.
BEGINS_CLONE = b"+clone"  # A new thread's first line often comes before its parent's call returns.
EXITED = b"+exited"
KILLED = b"+killed"

CLONES = (b"clone", b"clone3", b"fork", b"vfork")
_THREAD = rb"(?:\[pid +(\d{1,9})(?:<[^>]*>)?\] +|(\d{1,8})(?:<[^>]*>)? +)?"
_TIME = rb"(?:([1-3]?\d{9})|(\d\d):(\d\d):(\d\d))(?:\.(\d{1,9}))? +"  # A later time overflows 62 bits of ns.
_EXTRAS = rb"(?:\(\+ *[\d.]+\) )?(?:\[[ \w?]*\] )*"  # of -r, -n and -i
_LINE = re.compile(_THREAD + _TIME + _EXTRAS + rb"(?:(\w+)\(|<\.\.\. (\w+) resumed> ?|\+\+\+ (exited|killed))")
_ANY_CALL = re.compile(rb"^" + _THREAD + rb" *(?:[\d:.]+ +)?" + _EXTRAS + rb"\w+\(.*(\) += [-\d?]|<unfinished)", re.M)
_SUMMARY = re.compile(rb"^% time +seconds +usecs/call", re.M)
_RESULT = re.compile(rb"\) += (-?\d{1,18}|0x[\da-f]+|\?)(?:<([^>]*)>)?(?: (E[A-Z_\d]+))?")
_DURATION = re.compile(rb" <(\d{1,8})\.(\d{1,9})>$")
_UNFINISHED = b" <unfinished ...>"
_INTERRUPTION = re.compile(rb"strace: Process \d+ (at|de)tached$")  # On standard error it may split a line.
_NS_A_DAY = 86400 * 10**9
_OF_ONE_THREAD = re.compile(r"\.(\d{1,8})(\.gz)?$")


class Call(NamedTuple):
    start_ns: int
    tid: int  # 0 where strace names none
    name: bytes
    arguments: bytes = b""
    result: int = 0  # 0 if it is an address
    result_path: bytes | None = None
    error: bytes | None = None
    duration_ns: int | None = None


def is_strace(text: bytes) -> bool:
    """Return whether these are the first lines of strace's output, with any flags."""
    return bool(_ANY_CALL.search(text) or _SUMMARY.search(text) or _LINE.match(text))


def _nanoseconds(fraction: bytes | None) -> int:
    return int(fraction.ljust(9, b"0")) if fraction else 0


def _finished(start_ns: int, tid: int, name: bytes, text: bytes) -> Call | None:
    """Return the call whose text follows its opening bracket, or None if that has no result."""
    at = len(text)
    while (at := text.rfind(b")", 0, at)) >= 0:
        if found := _RESULT.match(text, at):
            number, path, error = found.groups()
            if number == b"?":
                return Call(start_ns, tid, name, error=b"EINTR")
            took = _DURATION.search(text, found.end())
            duration_ns = int(took[1]) * 10**9 + _nanoseconds(took[2]) if took else None
            result = 0 if number.startswith(b"0x") else int(number)
            return Call(start_ns, tid, name, text[:at], result, path, error, duration_ns)
    return None


class CallsOfFile:
    """The calls with the wanted `names` in one file. With -ff, that is one thread's, and is named for it."""

    def __init__(self, path: Path, names: Container[bytes]) -> None:
        self.lines = TextLines(path)
        self._names = names
        self.has_times = False
        self.has_fractions = False
        named = _OF_ONE_THREAD.search(path.name)
        self.tid = int(named[1]) if named else 0

    def __iter__(self) -> Iterator[Call]:
        unfinished: dict[int, tuple[int, bytes]] = {}
        latest_ns = 0
        held = b""
        for line in self.lines:
            if line.endswith(b"tached") and (interruption := _INTERRUPTION.search(line)):
                held += line[: interruption.start()]
                continue
            line = held + line
            held = b""
            found = _LINE.match(line)
            if not found:
                continue
            self.has_times = True
            marked, plain, unix, hours, minutes, seconds, fraction, name, resumed, ending = found.groups()
            if not ending and (name or resumed) not in self._names:
                continue
            tid = int(marked or plain or self.tid)
            now_ns = _nanoseconds(fraction)
            self.has_fractions |= bool(fraction)
            if unix:
                now_ns += int(unix) * 10**9
            else:  # The time of day starts again at midnight.
                now_ns += (int(hours) * 3600 + int(minutes) * 60 + int(seconds)) * 10**9
                now_ns += max(0, round((latest_ns - now_ns) / _NS_A_DAY)) * _NS_A_DAY
                latest_ns = now_ns
            text = line[found.end() :]
            if ending:
                yield Call(now_ns, tid, b"+" + ending)
                continue
            if resumed:
                # On standard error, the first thread is named only while there are others.
                begun = unfinished.pop(tid, None) or unfinished.pop(0, None)
                if not begun:
                    continue
                now_ns = begun[0]
                name = resumed
                text = begun[1] + text
            if text.endswith(_UNFINISHED):
                unfinished[tid] = (now_ns, text.removesuffix(_UNFINISHED))
                if name in CLONES:
                    yield Call(now_ns, tid, BEGINS_CLONE, text)
            elif call := _finished(now_ns, tid, name, text):
                yield call

    def check(self) -> None:
        """Refuse a file that has been read, and had no line with a time."""
        if not self.has_times:
            raise UsageError(
                f"{self.lines.path} is strace's output without the time of each call. Record with {USUAL_COMMAND}."
            )


def _runs(paths: list[Path]) -> list[list[Path]]:
    """Part files that are named alike but for a number. With -ff that is a thread's, but a user's may be a rank's."""
    if len(paths) == 1:
        return [paths]
    files = [CallsOfFile(path, CLONES) for path in paths]
    firsts = (_LINE.match(next(iter(file.lines), b"")) for file in files)
    # A run's first line is its command's start, if that is traced. No thread has the number 0.
    begin = [bool(first and first[8] == b"execve") for first in firsts]
    if all(begin) or not all(file.tid for file in files):
        begin = [True] * len(files)
    if sum(begin) < 2:
        return [paths]
    parents = {call.result: file.tid for file in files for call in file if call.result > 0}
    if not parents and not all(begin):  # The trace lacks the calls that make threads.
        return [paths]
    runs: dict[int, list[Path]] = {}
    for file in files:
        first = file.tid
        ancestors = set()
        while first in parents and first not in ancestors:  # A number may be used again.
            ancestors.add(first)
            first = parents[first]
        runs.setdefault(first, []).append(file.lines.path)
    return list(runs.values())


def jobs_among(paths: Sequence[Path]) -> list[list[Path]]:
    """Return the files of each run of strace. With -ff there are several, named alike but for the thread."""
    groups: dict[Path, list[Path]] = {}
    for path in paths:
        first = next(iter(TextLines(path)), b"")
        names_threads = (found := _LINE.match(first)) and (found[1] or found[2])
        common = path if names_threads else path.with_name(_OF_ONE_THREAD.sub(".*", path.name))
        groups.setdefault(common, []).append(path)
    return [run for group in groups.values() for run in _runs(group)]


def merged(files: Sequence[CallsOfFile]) -> Iterator[Call]:
    """Yield the calls of threads' files by their starts. Only the files of living threads are open."""
    if len(files) == 1:
        yield from files[0]
        return
    firsts = ((next(iter(file), None), number) for number, file in enumerate(files))
    # A parent's call comes before its child's of the same time, because its file began earlier or has a lower number.
    order = sorted((first.start_ns, first.tid, number) for first, number in firsts if first)
    heap: list[tuple[int, int, Call | None]] = [(start_ns, place, None) for place, (start_ns, *_) in enumerate(order)]
    calls = [iter(files[number]) for *_, number in order]
    while heap:
        _, place, call = heapq.heappop(heap)
        if call:
            yield call
        if following := next(calls[place], None):
            heapq.heappush(heap, (following.start_ns, place, following))
