"""The system calls of each pattern, beside those that the safetensors library makes for vLLM's strategies."""

import re
import shutil
import subprocess
import sys
from collections import defaultdict
from contextlib import chdir
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.phases.model_load.support import SMALL, load, shards

pytestmark = pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")

MIB = 1 << 20
MODEL = SMALL | {"model.transformer.vocab_size": 100_001, "model_load.shard_bytes": "19MiB"}


class Call(NamedTuple):
    thread: str
    name: str
    file: str
    arguments: str
    result: str


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    """The calls on the model's files in each case, and the files' sizes."""
    with chdir(tmp_path_factory.mktemp("strace")):
        load(MODEL)
        line = ["strace", "-fzy", "-s0", "--seccomp-bpf", "-o", "log", "-e", "chdir,openat,read,pread64,mmap,fadvise64"]
        subprocess.run([*line, sys.executable, Path(__file__).with_name("traced_loaders.py")], check=True)
        cases = defaultdict(list)
        case = None
        log = Path("log").read_text().replace(" <unfinished ...>\n", "")  # A thread's exit may split another's line.
        for thread, name, arguments, result in re.findall(r"(\d+) +(\w+)\((.*)\) += (.*)", log):
            if name == "chdir":
                case = arguments.strip('"').partition("case-")[2]
            elif file := re.search(r"model-\d+-of-\d+\.safetensors", arguments):
                cases[case].append(Call(thread, name, file[0], arguments, result))
        return cases, {path.name: path.stat().st_size for path in shards()}


def reads(calls):
    """The sizes that came of each file, in order."""
    found = defaultdict(list)
    for call in calls:
        if call.name in ("read", "pread64") and int(call.result):
            found[call.file].append(int(call.result))
    return dict(found)


def maps(calls):
    """Each file that was mapped for sequential use, with the length of its map, in order."""
    sequential = {call.file for call in calls if "POSIX_FADV_SEQUENTIAL" in call.arguments}
    lengths = {call.file: int(call.arguments.split(", ")[1]) for call in calls if call.name == "mmap"}
    return [(file, length) for file, length in lengths.items() if file in sequential]


def test_mmap_maps_each_file_and_reads_none(traced):
    cases, sizes = traced
    assert maps(cases["mmap"]) == maps(cases["real-lazy"]) == list(sizes.items())
    assert reads(cases["mmap"]) == reads(cases["real-lazy"]) == {}
    assert len({call.thread for call in cases["mmap"]}) == 1


def test_eager_reads_each_file_with_one_call(traced):
    cases, sizes = traced
    assert reads(cases["eager"]) == reads(cases["real-eager"]) == {name: [size] for name, size in sizes.items()}
    assert [call.file for call in cases["eager"] if call.name == "openat"] == list(sizes)
    assert not maps(cases["eager"])


def test_prefetch_reads_in_16_mib_beside_the_maps(traced):
    cases, sizes = traced
    expected = {name: [16 * MIB, size - 16 * MIB] if size > 16 * MIB else [size] for name, size in sizes.items()}
    assert reads(cases["prefetch"]) == reads(cases["real-prefetch"]) == expected
    assert maps(cases["prefetch"]) == maps(cases["real-prefetch"])
    for name in sizes:
        assert len({call.thread for call in cases["prefetch"] if (call.name, call.file) == ("pread64", name)}) == 1


@pytest.mark.usefixtures("direct_reads")
def test_parallel_makes_direct_ranged_reads_from_many_threads(traced):
    cases, sizes = traced
    calls = cases["parallel"]
    assert ["O_DIRECT" in call.arguments for call in calls if call.name == "openat"] == [True] * len(sizes)
    assert len({call.thread for call in calls if call.name == "pread64"}) > 1
    assert not maps(calls)
    for name, lengths in reads(calls).items():
        assert max(lengths) == 4 * MIB or max(lengths) <= sizes[name] < 4 * MIB
        assert sizes[name] <= sum(lengths) <= sizes[name] + 3 * 4096
