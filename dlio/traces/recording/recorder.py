"""One rank's recording: what the job is started with, and what is noted before and after it."""

import os
import shutil
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import dlio
from dlio.cluster import launched_rank, launched_size
from dlio.errors import DlioError
from dlio.resources import usable_cores
from dlio.traces.recording.parts import Claim, Ending, Parts
from dlio.traces.recording.supervisor import supervise

_LIBRARY = Path(dlio.__file__).with_name("_native") / f"librecorder{sysconfig.get_config_var('EXT_SUFFIX')}"
_HOOKS = Path(__file__).with_name("hooks")


def _program(words: Sequence[str]) -> str:
    """Name a command by its program and its script. Other words may be secrets."""
    scripts = (word for word in words[1:] if word.endswith((".py", ".sh")) and os.path.isfile(word))
    return " ".join(map(os.path.basename, filter(None, (words[0], next(scripts, None)))))


def claim_for(words: Sequence[str], *, is_anonymous: bool) -> Claim:
    if not _LIBRARY.is_file():
        raise DlioError(f"{_LIBRARY} is missing. Install dlio again.")
    ranks = launched_size()
    return Claim(
        rank=launched_rank() if ranks > 1 else 0,
        ranks=ranks,
        host=os.uname().nodename,
        cores=usable_cores(),
        unix_ns=time.time_ns(),
        program=_program(words),
        executable=os.path.abspath(shutil.which(words[0]) or words[0]),
        is_anonymous=is_anonymous,
    )


@contextmanager
def _listable(path: Path) -> Iterator[Path]:
    """Give a name for `path` that can stand in LD_PRELOAD, which splits at blanks and colons."""
    if not {" ", ":"} & set(str(path)):
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="dlio-record-") as folder:
        link = Path(folder, path.name)
        link.symlink_to(path)
        yield link


def _environment(library: Path, hooks: Path, parts: Parts) -> dict[str, str]:
    environment = dict(os.environ)
    with suppress(OSError):  # In the C locale, Python has set this variable for itself.
        if b"\0LC_CTYPE=" not in b"\0" + Path("/proc/self/environ").read_bytes():
            environment.pop("LC_CTYPE", None)
    # AddressSanitizer would refuse to start a program behind any preloaded library.
    firsts = {"LD_PRELOAD": library, "PYTHONPATH": hooks, "ASAN_OPTIONS": "verify_asan_link_order=0"}
    for name, first in firsts.items():
        environment[name] = f"{first}:{environment[name]}" if environment.get(name) else str(first)
    return environment | {"DLIO_RECORD": f"{library}:{hooks}:{parts.folder}"}


def _kernel_counts() -> dict[str, int]:
    """Return the I/O of the descendants that have ended, if the kernel counts it."""

    def counts(owner: str) -> dict[str, int]:
        lines = Path(f"/proc/{owner}/io").read_text().splitlines()
        return {name: int(count) for name, count in (line.split(":") for line in lines)}

    with suppress(OSError):
        own = counts(f"self/task/{os.getpid()}")
        return {name: count - own[name] for name, count in counts("self").items()}
    return {}


def run_recorded(words: Sequence[str], parts: Parts, rank: int, meanwhile: Callable[[], object]) -> Ending:
    """Run a command with the recorder in it, and call `meanwhile` once it has started."""
    with _listable(_LIBRARY) as library, _listable(_HOOKS) as hooks:
        environment = _environment(library, hooks, parts)
        before = _kernel_counts()
        status, left_processes = supervise(words, environment, meanwhile)
    counts = {name: max(0, count - before[name]) for name, count in _kernel_counts().items()}
    return Ending(rank, time.time_ns(), status, left_processes, counts.get("rchar"), counts.get("read_bytes"))
