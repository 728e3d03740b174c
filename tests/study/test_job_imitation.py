"""`dlio imitate`, on real jobs under strace and on simulated ones."""

import gzip
import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.study.simulated_job import Rank, files, rows, shuffled
from tests.support import answer, command, error_of, this_process

SAMPLE = Path(os.environ.get("DLIO_SAMPLES", Path(__file__).parents[3] / "shared/samples")) / "traces/dftracer"
needs_strace = pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")


def imitate(*words):
    return answer("imitate", *words, via=this_process)


def assert_keys(imitation, **sections):
    found = {name: {key: imitation["workload"][name].get(key) for key in keys} for name, keys in sections.items()}
    assert found == sections


def assert_reads_alike(imitation):
    """Run the workload of one rank, with steps of no time."""
    keys = ("train.computation_time=0", "train.computation_time_stdev=0", "reader.preprocess_time=0")
    Path("run.yaml").write_text(yaml.safe_dump(imitation["workload"]))
    result = answer("run", "run.yaml", *keys, via=this_process)
    parts = [result["io"], *([result["evaluation"]["io"]] if result["evaluation"] else [])]
    for name in ("bytes_read", "opens"):
        wanted = imitation["observed"][name] * imitation["scale"]
        assert sum(part[name] for part in parts) == pytest.approx(wanted, rel=0.05)


def make(count, size, suffix, folder="train", spread=0):
    Path("data", folder).mkdir(parents=True)
    generator = random.Random(0)
    for number in range(count):
        Path("data", folder, f"{number:04}{suffix}").write_bytes(bytes(size + generator.randint(-spread, spread)))


def job(**settings):
    return [sys.executable, "-S", str(Path(__file__).with_name("traced_job.py")), json.dumps(settings)]


def traced(**settings):
    subprocess.run(["strace", "-f", "-ttt", "-T", "-y", "-o", "job.strace", *job(**settings)], check=True)
    return "job.strace"


@pytest.mark.skipif(not SAMPLE.is_dir(), reason="needs the sample of DFTracer")
def test_the_sample_of_dftracer():
    imitation = imitate(SAMPLE)
    seen = imitation["observed"]
    assert (seen["ranks"], seen["files"], seen["bytes_read"]) == (2, 40, 2 * 14_658_196_100)
    assert (seen["requests"], seen["opens"], seen["steps"]) == (1800, 200, 25)
    assert_keys(
        imitation,
        dataset={"format": "hdf5", "num_samples_per_file": 1, "record_length_bytes": 146_579_449},
        reader={"batch_size": 4, "read_threads": 1, "sample_shuffle": "off"},
        train={"epochs": 5, "computation_time": 1.362, "overlap": False},
        model={"model_size_bytes": 11_420},
    )
    assert len(imitation["workload"]["reader"]["header_reads"]) == 8
    assert "2 ranks of 8" in imitation["warnings"][0]


@needs_strace
def test_files_of_one_sample_with_evaluations_and_checkpoints():
    make(60, 20_000, ".png", spread=8000)
    make(12, 20_000, ".png", "val")
    imitation = imitate(traced(epochs=3, threads=3, checkpoint=2 << 20))
    size = sum(path.stat().st_size for path in Path("data").rglob("*.png"))
    assert (imitation["observed"]["files"], imitation["observed"]["bytes_read"]) == (72, 3 * size)
    assert_keys(
        imitation,
        dataset={"format": "png", "num_files_train": 60, "num_files_eval": 12, "num_samples_per_file": 1},
        reader={"sample_shuffle": "seed"},
        train={"epochs": 3, "overlap": True},
        checkpoint={"fsync": True, "checkpoint_after_epoch": 1, "epochs_between_checkpoints": 1},
        model={"model_size_bytes": 2 << 20},
    )
    assert_reads_alike(imitation)


@needs_strace
@pytest.mark.parametrize(
    ("suffix", "settings", "reader"),
    [
        (".npy", {}, {"access": "indexed", "sample_shuffle": "seed", "keep_open": True}),
        (
            ".h5",
            {"reopens": True, "header": 96},
            {"sample_shuffle": "seed", "opens_per_file": 40, "header_reads": [96]},
        ),
        (".bin", {"shuffle": False}, {"access": "indexed", "sample_shuffle": "off", "file_shuffle": "off"}),
        (".tfrecord", {"chunk": 32768}, {"access": "stream", "file_shuffle": "seed", "transfer_size": 32768}),
        (".tar.gz", {"chunk": 8192, "shuffle": False}, {"file_shuffle": "off", "transfer_size": 8192}),
    ],
)
def test_files_of_many_samples(suffix, settings, reader):
    make(8, 40 * 10_000, suffix)
    imitation = imitate(traced(sample=10_000, **settings))
    assert_keys(imitation, reader=reader, train={"epochs": 2}, dataset={"num_files_train": 8})
    if "chunk" not in settings:
        assert_keys(imitation, dataset={"num_samples_per_file": 40, "record_length_bytes": pytest.approx(10_000, 0.01)})
    assert_reads_alike(imitation)


def test_a_recording_is_checked_and_leaves_only_the_workload():
    make(40, 30_000, ".npy")
    command("record", "--anonymous", "--output", "job.trace", "--", *job())
    shutil.rmtree("data")
    done = command("imitate", "job.trace", "--write-workload", "job.yaml", "--check", via=this_process)
    assert ["Opens", "80", "80"] in [line.split() for line in done.stdout.splitlines()]
    assert sorted(os.listdir()) == ["job.trace", "job.yaml"]


def test_a_check_that_does_not_hold_says_so():
    rank = Rank()
    rank.epoch(files(20, 5000), 4, 10)
    done = command("imitate", rank.write(), "train.epochs=2", "--check", "--json", status=3, via=this_process)
    assert json.loads(done.stdout)["check"]["misses"] == ["bytes_read", "opens"]


def test_steps_evaluations_and_checkpoints_keep_their_times_and_places():
    rank = Rank(workers=3, think_us=400)
    for epoch in range(1, 7):
        rank.epoch(shuffled(files(200, 9000), epoch), 10, 20_000)
        if epoch % 2 == 0:
            rank.epoch(files(30, 9000, "/secret/held"), 15, 7000, "_eval")
        if epoch in (2, 5):
            rank.save(f"/secret/run/{epoch}.pt", 123_456)
    imitation = imitate(rank.write(), "-o", "job.yaml")
    assert_keys(
        imitation,
        dataset={"format": "jpeg", "num_files_train": 200, "num_files_eval": 30, "record_length_bytes": 9000},
        reader={"batch_size": 10, "batch_size_eval": 15, "read_threads": 3},
        train={"epochs": 6, "computation_time": 0.02},
        evaluation={"eval_after_epoch": 2, "epochs_between_evals": 2, "eval_time": 0.007},
        checkpoint={"checkpoint_after_epoch": 2, "epochs_between_checkpoints": 3, "fsync": False},
    )
    assert imitation["workload"]["reader"]["preprocess_time"] == pytest.approx(0.0004, rel=0.02)
    assert imitation["observed"]["au_percent"] == 100
    text = Path("job.yaml").read_text()
    assert yaml.safe_load(text) == imitation["workload"]
    assert "secret" not in text
    assert "patient" not in text
    sources = ("measured", "inferred", "not in this kind of trace", "chosen")
    for line in text.splitlines():
        assert line.startswith("#") or line.endswith(":") or line.partition("  # ")[2].startswith(sources)
    assert "exists" in error_of("imitate", rank.path, "-o", "job.yaml", status=2, via=this_process)


def test_ranks_that_share_files_and_write_checkpoints_between_steps():
    for number in range(2):
        rank = Rank(number, 2)

        def save(step, rank=rank, number=number):
            if step % 5 == 0:
                rank.save(f"/run/media/ckpt{rank.now}/{number}.distcp", 50_000)

        for epoch in range(2):
            rank.epoch(shuffled(rows(3, 80, 6000), epoch)[number::2], 8, 5000, after_step=save)
        rank.write()
    imitation = imitate(".")
    assert (imitation["observed"]["ranks"], imitation["observed"]["checkpoints"]) == (2, 6)
    assert_keys(
        imitation,
        dataset={"num_files_train": 3, "num_samples_per_file": 80, "record_length_bytes": 6000},
        checkpoint={"steps_between_checkpoints": 5},
        model={"model_size_bytes": 50_000, "parallelism": {"zero_stage": 3}},
    )


def test_short_epochs_over_a_large_dataset():
    rank = Rank()
    for epoch in range(3):
        rank.epoch(shuffled(rows(2, 1000, 3000), epoch)[:200], 10, 100)
    imitation = imitate(rank.write())
    assert_keys(imitation, train={"epochs": 3, "total_training_steps": 20})
    assert imitation["workload"]["dataset"]["num_samples_per_file"] > 950
    assert_reads_alike(imitation)


def test_samples_that_share_a_chunk_do_not_count_as_more_epochs():
    rank = Rank()
    for epoch in range(2):
        rank.epoch(shuffled(rows(2, 20, 16_000) * 4, epoch), 8, 100)
    imitation = imitate(rank.write())
    assert_keys(imitation, train={"epochs": 2}, dataset={"num_samples_per_file": 80, "record_length_bytes": 16_000})


def test_a_dataset_that_is_read_once_and_kept():
    rank = Rank(workers=0)
    rank.epoch(files(40, 5000), 4, 1000)
    for _ in range(2):
        rank.epoch(files(40, 0), 4, 1000)
    imitation = imitate(rank.write())
    assert_keys(imitation, reader={"read_type": "memory", "batch_size": 4}, train={"epochs": 3, "overlap": False})
    assert_reads_alike(imitation)


def test_without_steps_the_pauses_give_the_batch_and_its_time():
    rank = Rank(think_us=50)
    rank.epoch(shuffled(files(240, 5000), 0), 12, 30_000)
    lines = [line for line in rank.write().read_text().splitlines() if "compute" not in line]
    rank.path.write_text("\n".join(lines))
    imitation = imitate(rank.path)
    assert_keys(imitation, reader={"batch_size": 12}, train={"computation_time": 0.03})
    assert imitation["sources"]["train.computation_time"]["source"] == "inferred"


def test_a_dataset_that_is_converted_and_then_mapped():
    rank = Rank()
    rank.call("pread", "/d/source.parquet", offset=0, count=3 << 20, ret=3 << 20)
    rank.save("/cache/train.arrow", 4 << 20)
    rank.call("mmap", "/cache/train.arrow", offset=0, length=4 << 20)
    rank.now += 1000
    for _ in range(2):
        rank.epoch(files(64, 0), 8, 100)
    imitation = imitate(rank.write())
    assert_keys(
        imitation,
        workflow={"checkpoint": False},
        dataset={"format": "mmap_indexed_binary", "num_samples_per_file": 64, "record_length_bytes": 65536},
        train={"epochs": 2},
    )
    assert "memory maps" in imitation["warnings"][0]


def test_weights_and_settings_are_not_the_dataset_but_labels_are():
    rank = Rank()
    for path, size in (("/m/model.safetensors", 10**9), ("/m/resnet.pth", 10**8), ("/home/a/logo.jpg", 300)):
        rank.call("pread", path, offset=0, count=size, ret=size)
    pairs = zip(files(40, 9000), files(40, 3000, suffix=".txt"), strict=True)
    rank.epoch([sample for pair in pairs for sample in pair], 8, 100)
    imitation = imitate(rank.write())
    assert (imitation["observed"]["files"], imitation["observed"]["bytes_read"]) == (80, 40 * 12_000)
    assert "/m/model.safetensors" in imitation["warnings"][0]


@pytest.mark.parametrize(
    ("samples", "scale", "counts"),
    [(files(400, 5000), "0.1", (40, 1)), (rows(2, 200, 5000), "25%", (1, 100)), (rows(8, 50, 5000), "0.5", (4, 50))],
)
def test_a_scaled_dataset_keeps_its_samples(samples, scale, counts):
    rank = Rank()
    rank.epoch(shuffled(samples, 0), 4, 100)
    imitation = imitate(rank.write(), "--scale", scale)
    dataset = imitation["workload"]["dataset"]
    assert (dataset["num_files_train"], dataset["num_samples_per_file"], dataset["record_length_bytes"]) == (
        *counts,
        5000,
    )
    assert_reads_alike(imitation)


def test_a_cut_trace_is_used_as_far_as_it_goes():
    rank = Rank()
    for epoch in range(3):
        rank.epoch(shuffled(files(200, 5000), epoch), 4, 100)
    packed = gzip.compress(rank.write().read_bytes(), 0)
    Path("cut.pfw.gz").write_bytes(packed[: len(packed) // 2])
    imitation = imitate("cut.pfw.gz")
    assert imitation["observed"]["is_cut"]
    assert "cut.pfw.gz is cut" in imitation["warnings"][0]
    assert imitation["observed"]["bytes_read"] == pytest.approx(300 * 5000, rel=0.05)
    assert_reads_alike(imitation)


@pytest.mark.parametrize("seed", range(25))
def test_any_small_job_gives_a_workload_that_loads(seed):
    generator = random.Random(seed)
    ranks = generator.choice([1, 1, 3])
    suffix = generator.choice([".jpg", ".h5", ".tar", ".parquet", ".npz", ".csv", ""])
    samples = rows(
        generator.choice([1, 2, 9]), generator.choice([1, 2, 30]), generator.choice([70_000, 70_001]), suffix
    )
    for number in range(ranks):
        rank = Rank(number, ranks, workers=generator.choice([0, 1, 4]))
        for _ in range(generator.choice([1, 3])):
            order = generator.choice([samples, shuffled(samples, seed), generator.choices(samples, k=5), samples[:1]])
            rank.epoch(order, generator.choice([1, 7]), generator.choice([0, 900]))
            if generator.random() < 0.3:
                rank.epoch(generator.choice([files(2, 900), samples[:2]]), 3, 10, "_eval")
            if generator.random() < 0.3:
                rank.save("/secret/model.pt", 10)
        lines = rank.write().read_text().splitlines()
        lacking = generator.choice(["compute", "__getitem__", '"open"', "nothing"])
        rank.path.write_text("\n".join(line for line in lines if lacking not in line))
    imitation = imitate(".", "--scale", generator.choice(["1", "1", "0.01"]), "-o", "job.yaml")
    assert answer("plan", "job.yaml", via=this_process)
    assert imitation["observed"]["ranks"] == ranks


def test_bad_input_gets_a_message():
    rank = Rank()
    rank.call("pread", "/home/a/settings.yaml", offset=0, count=300, ret=300)
    Path("notes.txt").write_text("Nothing here.\n")
    Path("empty").touch()
    for words, message in (
        ([rank.write()], "trace-0-of-1.pfw: the trace has no dataset in it"),
        (["notes.txt"], "notes.txt is no trace"),
        (["empty"], "empty is no trace"),
        (["missing"], "cannot read missing"),
        ([rank.path, "--scale", "10"], "such as 0.1"),
        ([rank.path, "reader.batch=3"], "reader.batch_size"),
    ):
        assert message in error_of("imitate", *words, status=2, via=this_process)
