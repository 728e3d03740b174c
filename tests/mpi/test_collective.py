import json
import re
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import h5py
import numpy as np
import psutil
import pytest

from dlio.cluster.groups import draw_readers, split_ranks
from tests.support import BIN, COMPRESSIONS, FORMATS, answer, error_of, generate, launcher, program

COLLECTIVE = {"reader.file_access": "collective"}


def every_g(ranks, **more):
    return [COLLECTIVE | {"reader.collective_groups": g} | more for g in range(1, ranks + 1)]


def keys_of(folder, epoch=1, **reader):
    return {"dataset.data_folder": folder, "train.epochs": epoch} | {f"reader.{k}": v for k, v in reader.items()}


def assert_same_batches(ranks, cases, samples, via):
    Path("cases.json").write_text(json.dumps(cases))
    done = program("compare.py", "cases.json", ranks=ranks, via=via)
    assert done.stdout.split() == [str(sum(len(variants) for _, variants in cases)), str(samples)], done.stderr
    assert "other batches" not in done.stderr


@pytest.mark.parametrize("ranks", range(1, 7))
def test_each_rank_gets_the_batches_that_it_would_have_read(ranks, running_ranks):
    cases = []
    for name in FORMATS:
        generate(name, 7, 31, 6000, f"{name}-many")
        generate(name, 1, 217, 6000, f"{name}-one")
        for epoch, folder in enumerate((f"{name}-many", f"{name}-one"), 1):
            shuffled = {"sample_shuffle": "seed", "file_shuffle": "seed", "shuffle_size": 10, "read_threads": 2}
            cases += [(keys_of(folder, epoch, batch_size=3, **reader), every_g(ranks)) for reader in ({}, shuffled)]
    assert_same_batches(ranks, cases, 217 * len(cases), via=running_ranks)


def test_3_samples_on_4_ranks(running_ranks):
    for name in FORMATS:
        generate(name, 1, 3, folder=name)
    variants = [*every_g(4), {"storage.engine": "mpiio"}]
    assert_same_batches(
        4, [(keys_of(name, epoch), variants) for name in FORMATS for epoch in (1, 2, 3)], 36, via=running_ranks
    )


def test_145_files_on_3_ranks_at_batch_16(running_ranks):
    for name in FORMATS:
        generate(name, 145, 1, 7000, name)
    assert_same_batches(
        3, [(keys_of(name, batch_size=16, file_shuffle="seed"), every_g(3)) for name in FORMATS], 580, via=running_ranks
    )


@pytest.mark.parametrize("engine", ["pread", "aiofiles", "mpiio"])
def test_every_engine_compression_and_way_of_reading(engine, running_ranks):
    folders = []
    for name, compression in COMPRESSIONS:
        folders.append(f"{name}-{compression}")
        files = 1 if name == "hdf5" else 2
        generate(name, files, 100 // files, 4000, folders[-1], compression=compression, compression_level=0)
    by_h5py = {"scaleoffset": 0, "fillvalue": 99}
    for folder, options in {"tall": {"chunks": (8, 500), "compression": "gzip"}, "h5py": by_h5py}.items():
        folders.append(f"{folder}.h5")
        with h5py.File(folders[-1], "w") as file:
            file.create_dataset("x", data=np.random.default_rng(0).integers(0, 9, (100, 900), np.int32), **options)
    ways = [
        ({"access": "stream", "sample_shuffle": "seed", "shuffle_size": 32}, {"train.overlap": False}),
        ({"access": "indexed", "sample_shuffle": "seed"}, {"reader.transfer_size": 7000}),
        ({"access": "indexed", "drop_last": True}, {"reader.queue_bytes": 1, "reader.computation_threads": 2}),
    ]
    on = {"storage.engine": engine}
    cases = [
        (keys_of(folder, batch_size=3, read_threads=2, **reader), [COLLECTIVE | on | more, on | more])
        for folder in folders
        for reader, more in ways[: 1 if "bz2" in folder else 3]
    ]
    assert_same_batches(
        3, cases, sum(99 if keys.get("reader.drop_last") else 100 for keys, _ in cases), via=running_ranks
    )


@pytest.mark.skipif(psutil.virtual_memory().available < 8 << 30, reason="needs 8 GiB of memory")
@pytest.mark.parametrize("engine", ["pread", "mpiio"])
def test_a_sample_past_2_gib_from_a_sparse_file(engine):
    sizes = [10, 2**31 + 12_345]
    for number, size in enumerate(sizes):
        with h5py.File(f"{number}.h5", "w") as file:
            file.create_dataset("x", (1, size), np.uint8)[0, -4:] = list(b"end%d" % number)
    seed = next(seed for seed in range(99) if draw_readers([[0, 1]], seed, 0) == [0])
    keys = COLLECTIVE | {"dataset.data_folder": ".", "train.seed": seed, "storage.engine": engine}
    done = program("tails.py", json.dumps(keys), ranks=2)
    assert json.loads(done.stdout) == [[[sizes[0], 0, "end0"]], [[sizes[1], 0, "end1"]]], done.stderr


def test_the_result_shows_who_read_and_what_was_sent(running_ranks):
    generate("hdf5", 1, 4000, 4096)
    result = answer(
        "-gd", 0, "-fa", "collective", "--collective-groups", 2, "-e", 6, "-bs", 10, ranks=5, via=running_ranks
    )
    shared = result["collective"]
    total = 6 * 4000 * 4096
    assert shared["groups"] == [[0, 1, 2], [3, 4]]
    assert shared["readers"] == [draw_readers(shared["groups"], 123, epoch) for epoch in range(6)]
    assert len(set(map(tuple, shared["readers"]))) > 1
    turns = Counter(rank for readers in shared["readers"] for rank in readers)
    assert [rank["bytes_read"] for rank in result["per_rank"]] == [
        turns[rank] * (3 if rank < 3 else 2) * 800 * 4096 for rank in range(5)
    ]
    assert (shared["bytes_read"], shared["bytes_sent"]) == (total, total * 3 // 5)
    assert shared["send_seconds"] > 0
    assert shared["requests_before_merging"] == 24_000
    assert shared["requests_after_merging"] == result["io"]["reads"] <= 6 * 5 * 4  # rounds of 1 MiB or more


def test_the_default_is_a_group_a_host_and_a_group_a_rank_is_not_collective(running_ranks):
    generate("npz", 2, 30)
    assert answer("run", "reader.file_access=collective", ranks=3, via=running_ranks)["collective"]["groups"] == [
        [0, 1, 2]
    ]
    apart = answer("run", "reader.file_access=collective", "reader.collective_groups=3", ranks=3, via=running_ranks)
    assert (apart["collective"]["bytes_sent"], apart["io"]["reads"]) == (0, 60)
    assert "only 3 ranks" in error_of(
        "-fa", "collective", "--collective-groups", 4, status=2, ranks=3, via=running_ranks
    )


def test_a_gap_is_crossed_only_where_that_is_cheaper(running_ranks):
    generate("hdf5", 1, 2000, 100_000)
    keys = ["reader.file_access=collective", "reader.sample_shuffle=seed", "train.total_training_steps=10"]
    local = answer("run", *keys, ranks=2, via=running_ranks)["io"]
    assert local["bytes_read"] == 20 * 100_000
    distant = answer("run", *keys, "storage.added_latency=0.004", ranks=2, via=running_ranks)["io"]
    assert distant["reads"] < local["reads"]
    assert distant["bytes_read"] - local["bytes_read"] <= (20 - distant["reads"]) * 0.004032 * 2**30
    narrow = answer(
        "run", *keys, "storage.added_latency=0.004", "reader.collective_gap_bytes=0", ranks=2, via=running_ranks
    )["io"]
    assert narrow["bytes_read"] == local["bytes_read"]


def test_stream_files_are_opened_once_and_memory_reads_once(running_ranks):
    generate("tfrecord", 7, 40, 100_000)
    keys = ["reader.file_access=collective", "reader.read_type=memory", "train.epochs=3"]
    result = answer("run", *keys, "train.accelerators_per_rank=2", ranks=3, via=running_ranks)
    assert (result["io"]["opens"], result["train"]["samples"], result["accelerators"]) == (7, 840, 6)
    assert len(result["collective"]["readers"]) == 1


@pytest.mark.parametrize("overlap", [True, False])
@pytest.mark.parametrize("shuffle_size", [5, 41, 1000])
def test_uneven_shards_and_the_tightest_queue_never_deadlock_with_the_steps(shuffle_size, overlap, running_ranks):
    generate("tfrecord", 4, 37, 20_000)
    keys = f"reader.shuffle_size={shuffle_size} train.overlap={overlap} reader.batch_size=3 train.epochs=4".split()
    tight = ["reader.file_access=collective", "reader.queue_bytes=1", "reader.sample_shuffle=seed"]
    assert answer("run", *keys, *tight, ranks=3, via=running_ranks)["train"]["samples"] == 4 * 148


def test_a_rank_may_leave_a_loader_early(running_ranks):
    generate("hdf5", 1, 90, 200_000)
    done = program("leaving.py", ranks=3, via=running_ranks)
    outcomes = json.loads(done.stdout)
    (reader,) = draw_readers([[0, 1, 2]], 123, 0)
    served = [[1 if rank == leaver else 30 for rank in range(3)] for leaver in range(3)]
    assert max(outcomes[3 + reader]) < 30  # its exception ends the others with an error, and not with a wait
    outcomes[3 + reader] = served[reader]
    assert outcomes == served * 2


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_strace_sees_only_the_drawn_rank_read_and_far_fewer_calls():
    (path,) = generate("hdf5", 1, 2048, 4096)
    with h5py.File(path) as file:
        data_offset = file["records"].id.get_offset()

    def reads_by_rank(groups):
        script = f'exec strace -f -y -s0 -e trace=pread64 -o {groups}.${{PMI_RANK:-$PMIX_RANK}} "$@"'
        line = [*launcher(4), "sh", "-c", script, "sh", BIN / "dlio", "-gd", "0", "-fa", "collective"]
        subprocess.run([*line, "--collective-groups", str(groups)], check=True, capture_output=True, timeout=120)
        call = re.compile(rf"{path.name}>, .*, \d+, (\d+)\) = (\d+)")
        calls = [call.findall(Path(f"{groups}.{rank}").read_text()) for rank in range(4)]
        return [[int(got) for offset, got in rank if int(offset) >= data_offset] for rank in calls]

    together = reads_by_rank(1)
    apart = reads_by_rank(4)
    (reader,) = draw_readers([[0, 1, 2, 3]], 123, 0)
    assert list(map(sum, together)) == [2048 * 4096 * (rank == reader) for rank in range(4)]
    assert list(map(len, apart)) == [512] * 4
    assert len(together[reader]) <= 2048 / 4


@pytest.mark.parametrize(
    ("hosts", "count", "groups"),
    [
        ("aaaaa", 2, [[0, 1, 2], [3, 4]]),
        ("abab", 2, [[0, 2], [1, 3]]),
        ("abcabc", 2, [[0, 1, 3, 4], [2, 5]]),
        ("abbbb", 3, [[0], [1, 2], [3, 4]]),
        ("aab", 3, [[0], [1], [2]]),
    ],
)
def test_groups_keep_a_hosts_ranks_together(hosts, count, groups):
    assert split_ranks(hosts, count) == groups


def test_mpiio_passes_hints_on_and_reads_a_shared_file_collectively(running_ranks):
    generate("hdf5", 1, 1000, 4096)
    keys = ["storage.engine=mpiio", "storage.mpiio_hints.cb_buffer_size=2097152", "storage.mpiio_hints.nonsense=1"]
    shared = answer("run", *keys, ranks=3, via=running_ranks)
    alone = answer("run", *keys)
    assert (shared["mpiio"]["collective"], alone["mpiio"]["collective"]) == (True, False)
    assert shared["io"]["bytes_read"] == alone["io"]["bytes_read"] == 4_096_000
    assert (shared["io"]["reads"], alone["io"]["reads"]) == (6, 1000)
    for result in (shared, alone):
        assert result["mpiio"]["hints"]["cb_buffer_size"] == "2097152"
        assert any("nonsense" in warning for warning in result["warnings"]) != ("nonsense" in result["mpiio"]["hints"])
