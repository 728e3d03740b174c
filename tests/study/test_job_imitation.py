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

from dlio.study.job_imitation.check import computing_seconds
from dlio.traces.model import Op, Thread
from dlio.workload import load_workload
from tests.study.simulated_job import Rank, files, rows, shuffled
from tests.support import answer, command, error_of, this_process
from tests.traces.recordings import MILLISECOND, made_up, save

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


@pytest.mark.parametrize("ahead", [1, 2])
def test_the_time_of_collating_counts_and_that_of_waiting_for_the_steps_does_not(ahead):
    """Each of two workers is given `ahead` batches of 4. A sample takes 1 ms, collating 8 more, and a step 50."""
    events = [(0, 1, Op.EPOCH, 0, None, 0, 0, 0)]
    free = [1, 1]
    taken = []
    for batch in range(40):
        worker = batch % 2
        now = max(free[worker], taken[batch - 2 * ahead] if batch >= 2 * ahead else 0)
        for sample in range(4 * batch, 4 * batch + 4):
            calls = ((Op.OPEN, -1, 0, 3), (Op.READ, 0, 4096, 4096), (Op.CLOSE, -1, 0, 0))
            events += [(now + at, 1, op, 1 + worker, f"/d/{sample}.jpg", *rest) for at, (op, *rest) in enumerate(calls)]
            now += MILLISECOND
        free[worker] = now + 8 * MILLISECOND
        asked = taken[-1] + 50 * MILLISECOND if taken else 1
        taken.append(max(asked, free[worker]))
        events.append((asked, taken[-1] - asked, Op.WAIT, 0, None, 0, 4, 0))
        events.append((taken[-1], 50 * MILLISECOND, Op.STEP, 0, None, 0, 4, 0))
    threads = [Thread("node", 0, 10, 10), Thread("node", 0, 11, 11, 10), Thread("node", 0, 12, 12, 10)]
    imitation = imitate(save(made_up(events, threads)))
    assert imitation["workload"]["reader"]["preprocess_time"] == pytest.approx(0.003, rel=0.03)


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


def recording(*passes):
    """Each pass is a loader's number, its samples, its batch size, its step's milliseconds, and any steps to take."""
    events = []
    now = 0
    for loader, samples, batch, step_ms, *steps in passes:
        events.append((now, 0, Op.EPOCH, 0, None, loader, 0, 0))
        for number, first in enumerate(range(0, len(samples), batch)):
            events.append((now, MILLISECOND, Op.WAIT, 0, None, loader, batch, 0))
            events += [(now + 1, 1, Op.READ, 0, path, at, size, size) for path, at, size in samples[first:][:batch]]
            now += MILLISECOND
            if not steps or number < steps[0]:
                events.append((now, step_ms * MILLISECOND, Op.STEP, 0, None, loader, batch, 0))
                now += step_ms * MILLISECOND
    return save(made_up(events, [Thread("node", 0, 10, 10)]))


@pytest.mark.parametrize(("held_count", "is_made_anew"), [(40, False), (80, False), (80, True)])
def test_a_large_evaluation_is_no_training_here_or_in_the_report(held_count, is_made_anew):
    training = files(40, 5000, "/d/a")
    held = files(held_count, 5000, "/d/b")
    passes = [((1 + epoch * is_made_anew, training, 4, 50), (0, held, 4, 10)) for epoch in range(3)]
    trace = recording(*(one for epoch in passes for one in epoch))
    assert_keys(
        imitate(trace),
        dataset={"num_files_train": 40, "num_files_eval": held_count},
        train={"epochs": 3, "computation_time": 0.05},
        evaluation={"eval_time": 0.01},
    )
    assert answer("report", trace, via=this_process)["runs"][0]["train.compute_seconds"] == pytest.approx(1.5)


def test_a_trial_of_the_evaluation_before_the_training_adds_no_training_files():
    held = files(20, 5000, "/d/b")
    imitation = imitate(recording((0, held[:12], 4, 10, 1), (1, files(40, 5000, "/d/a"), 4, 50), (0, held, 4, 10)))
    assert (imitation["observed"]["files"], imitation["observed"]["evaluation_files"]) == (60, 20)
    assert imitation["workload"]["dataset"]["num_files_eval"] == 32


@pytest.mark.parametrize("saves", [0, 1])
def test_pictures_logs_and_small_tensors_are_no_checkpoints(saves):
    rank = Rank()

    def log(step):
        rank.save(f"/my_model/preds{step}.png", 400_000)
        rank.save("/my_model/progress", 20)
        if saves:
            rank.save("/my_model/loss.pt", 900)

    for epoch in range(2):
        rank.epoch(files(40, 5000), 4, 1000, after_step=log)
        if saves:
            rank.save(f"/my_model/{epoch}.bin", 100_000)
    seen = imitate(rank.write())["observed"]
    assert (seen["checkpoints"], seen["checkpoint_bytes"]) == (2 * saves, 2 * saves * 100_900)


def test_checkpoints_that_no_schedule_fits_are_warned_of():
    rank = Rank()
    for due in [(6,), (2, 8)]:
        rank.epoch(files(40, 5000), 4, 1000, after_step=lambda step, due=due: step in due and rank.save("/a.pt", 9000))
    assert "2 checkpoints where the job wrote 3" in imitate(rank.write())["warnings"][0]


def test_a_dataset_that_is_copied_first_counts_once():
    rank = Rank()
    for path, _, size in files(40, 5000, "/nfs"):
        rank.call("pread", path, offset=0, count=size, ret=size)
        rank.save(path.replace("/nfs", "/local"), size)
    rank.epoch(files(40, 5000, "/local"), 4, 1000)
    imitation = imitate(rank.write())
    assert (imitation["observed"]["files"], imitation["observed"]["bytes_read"]) == (40, 40 * 5000)
    assert "/nfs/" in imitation["warnings"][0]


def test_a_trace_that_is_there_twice_counts_once():
    rank = Rank()
    rank.epoch(files(20, 5000), 4, 10)
    shutil.copy(rank.write(), "copy.pfw")
    assert imitate(".", rank.path)["observed"]["bytes_read"] == 20 * 5000
    Path("copy.pfw.gz").write_bytes(gzip.compress(rank.path.read_bytes()))
    assert "the same trace" in error_of("imitate", ".", status=2, via=this_process)


def test_what_was_worked_out_from_a_key_follows_it():
    samples = rows(2, 1000, 3000)
    trace = recording(*((0, shuffled(samples, epoch)[:200], 10, 10 + 20 * epoch) for epoch in range(2)))
    plain = imitate(trace)["workload"]
    assert (plain["train"]["computation_time_stdev"], plain["train"]["total_training_steps"]) == (0.01, 20)
    changed = imitate(trace, "train.computation_time=2e-3", "dataset.num_files_train=8", "reader={batch_size: 20}")
    assert_keys(
        changed,
        dataset={"num_files_train": 8},
        reader=plain["reader"] | {"batch_size": 20},
        train={"computation_time": 0.002, "computation_time_stdev": 0.001, "total_training_steps": 40},
    )
    assert changed["workload"]["dataset"]["data_folder"] != plain["dataset"]["data_folder"]
    respelt = imitate(trace, "train.computation_time.mean=0.3", "dataset.record_length=500", "output.folder=1")
    assert_keys(
        respelt,
        dataset={"record_length_bytes": 500, "record_length": None},
        train={"computation_time": 0.3, "computation_time_stdev": 0, "computation_time_shape": None},
        output={"folder": "1"},
    )


def test_a_check_runs_on_the_storage_that_is_named_and_leaves_no_checkpoints():
    rank = Rank()
    rank.epoch(files(20, 5000), 4, 10)
    Path("trial").mkdir()
    imitate(rank.write(), "storage.storage_root=trial", "workflow.checkpoint=true", "--check")
    assert len(list(Path("trial").rglob("*.jp*g"))) == 20
    assert sorted(os.listdir()) == [rank.path.name, "trial"]


def test_the_length_of_a_check_is_known_beforehand():
    rank = Rank()
    for _ in range(3):
        rank.epoch(files(40, 5000), 4, 30_000_000)
    assert computing_seconds(load_workload(None, imitate(rank.write())["workload"]), 1) == 900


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
