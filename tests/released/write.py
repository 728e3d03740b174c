"""`write.py FOLDER` fills a new folder with what the dlio on PYTHONPATH stores. See README.md."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import dlio

DLIO = [sys.executable, "-m", "dlio"]
SMALL = {"num_files_train": 2, "num_samples_per_file": 3, "record_length_bytes": 100}
IMAGES = {"num_samples_per_file": 1, "record_length_bytes": 600}
COLUMNS = [{"name": "tokens", "dtype": "int32", "size": 8}, {"name": "weight", "dtype": "float32"}]
COMPRESSIONS = {
    "tfrecord": ["gzip", "zlib"],
    "hdf5": ["gzip", "lzf"],
    "npz": ["zip"],
    "csv": ["gzip", "bz2", "zip", "xz"],
    "parquet": ["snappy", "zstd"],
    "webdataset": ["gzip"],
}
DATASETS = {
    **{name: {"format": name} for name in (*COMPRESSIONS, "npy", "indexed_binary", "mmap_indexed_binary")},
    **{name: {"format": name} | IMAGES for name in ("jpeg", "png")},
    **{
        f"{name}-{kind}": {"format": name, "compression": kind}
        for name, kinds in COMPRESSIONS.items()
        for kind in kinds
    },
    "npz-valid": {"format": "npz", "num_files_eval": 2, "num_subfolders_train": 2, "num_subfolders_eval": 2},
    "tfrecord-varied": {"format": "tfrecord", "record_length_bytes_stdev": 30, "file_prefix": "part"},
    "npy-varied": {"format": "npy", "record_length_bytes_stdev": 30},
    "npy-shaped": {"format": "npy", "record_length_bytes": None, "record_dims": [4, 5], "record_element_type": "int16"},
    "npy-reducible": {"format": "npy", "record_length_bytes": 1024, "compress_ratio": 2, "dedup_ratio": 2},
    "hdf5-chunked": {"format": "hdf5", "enable_chunking": True, "chunk_size": 50},
    "parquet-columns": {"format": "parquet", "record_length_bytes": None, "parquet.columns": COLUMNS},
    "tfrecord-many": {"format": "tfrecord", "num_files_train": 7, "num_samples_per_file": 5, "record_length_bytes": 8},
}
TRANSFORMER = {
    "model.num_layers": 2,
    "model.transformer.vocab_size": 8,
    "model.transformer.hidden_size": 4,
    "model.transformer.ffn_hidden_size": 8,
    "model.transformer.num_attention_heads": 2,
    "model.transformer.num_kv_heads": 1,
}
# The ranks, the number of checkpoints, and the keys.
CHECKPOINTS = {
    "transformer": (1, 2, TRANSFORMER),
    "sized": (1, 1, {"model.model_size_bytes": 3000, "train.seed": 7}),
    "constant": (1, 1, {"model.model_size_bytes": 600, "checkpoint.randomize_tensor": False}),
    "zero3": (2, 1, TRANSFORMER | {"model.parallelism.zero_stage": 3}),
    "pipeline": (2, 1, TRANSFORMER | {"model.parallelism.zero_stage": 1, "model.parallelism.pipeline": 2}),
    "torch": (1, 1, TRANSFORMER | {"checkpoint.writer": "torch"}),
    "no-model": (1, 1, {}),
}
SWEEP = """\
parameters:
  workflow.generate_data: true
  dataset.data_folder: generated
  dataset.num_files_train: 2
  dataset.num_samples_per_file: 4
  dataset.record_length_bytes: 100
  train.computation_time: 0.05
variables:
  reader.batch_size: [2, 4]
  dataset.format: [npz, tfrecord]
"""
FINISHED_SWEEP = """\
parameters:
  workflow.checkpoint: true
  checkpoint.fsync: true
  model.model_size_bytes: 100
  reader.data_loader: synthetic
  dataset.num_files_train: 4
  dataset.record_length_bytes: "$(50 * ${launch.ranks})$"
  launch.ranks: 2
repeats: 2
"""


def launcher(ranks):
    return [str(Path(sys.executable).with_name("mpiexec")), "-n", str(ranks)] if ranks > 1 else []


def words(keys):
    return [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in keys.items()]


def command(*line, ranks=1, status=0, cwd=None):
    done = subprocess.run([*launcher(ranks), *DLIO, *line], capture_output=True, text=True, cwd=cwd, check=False)
    assert done.returncode == status, done.stderr


def interrupt(*line, when, cwd=None):
    with subprocess.Popen([*DLIO, *line], cwd=cwd) as process:
        while not when():
            assert process.poll() is None
            time.sleep(0.005)
        process.terminate()


def save(path, entries):
    """Write a list or a mapping as JSON, with one entry on each line."""
    if isinstance(entries, dict):
        lines = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items()]
        text = "{\n" + ",\n".join(lines) + "\n}\n"
    else:
        text = "[\n" + ",\n".join(map(json.dumps, entries)) + "\n]\n"
    Path(path).write_text(text)


def write_datasets():
    index = {}
    for number, (name, dataset) in enumerate(DATASETS.items()):
        keys = {f"dataset.{key}": value for key, value in (SMALL | dataset).items() if value is not None}
        keys["dataset.data_folder"] = f"datasets/{name}"
        if number % 2:
            keys["train.seed"] = number
        workload = dlio.load_workload(None, keys)
        dlio.generate(workload)
        samples = {}
        with dlio.Loader(workload) as loader:
            for batch in loader:
                samples.update(zip(batch.ids.tolist(), batch, strict=True))
        ordered = [np.asarray(samples[number]) for number in range(len(samples))]
        digest = hashlib.sha256(b"".join(sample.tobytes() for sample in ordered)).hexdigest()
        shapes = [list(sample.shape) for sample in ordered]
        index[name] = {"keys": keys, "dtype": str(ordered[0].dtype), "shapes": shapes, "sha256": digest}
    save("datasets.json", index)


def write_checkpoints():
    index = {}
    for name, (ranks, count, model) in CHECKPOINTS.items():
        folder = Path("checkpoints", name)
        keys = {"workflow.train": False, "workflow.checkpoint": True, "checkpoint.checkpoint_folder": str(folder)}
        keys |= model
        command("run", *words(keys), f"checkpoint.num_checkpoints_write={count}", ranks=ranks)
        written = json.loads(Path("output/result.json").read_text())["checkpoint"]
        names = [write["name"] for write in written["writes"]]
        index[name] = {"keys": keys, "ranks": ranks, "names": names, "bytes": written["bytes_written"]}
    # This file has 4 MiB that do not compress, so its digest stands for it.
    (large,) = Path("checkpoints/no-model").glob("*/model_0.bin")
    index["no-model"]["left_out"] = {"path": str(large), "sha256": hashlib.sha256(large.read_bytes()).hexdigest()}
    large.unlink()
    shutil.rmtree("output")
    save("checkpoints.json", index)


def write_results():
    many = ["dataset.data_folder=datasets/tfrecord-many", "reader.batch_size=5"]
    for _ in range(2):
        command("run", *many, "train.computation_time=0.02", "output.folder=results/plain")
        command("run", *many, "train.computation_time=0.06", "output.folder=results/slower")
    command("run", *many, "train.computation_time=0.02", "output.folder=results/two-ranks", ranks=2)
    full = {
        "dataset.data_folder": "datasets/npz-valid",
        "workflow.evaluation": True,
        "workflow.checkpoint": True,
        "workflow.profiling": True,
        "monitor.frequency": 0.05,
        "train.epochs": 2,
        "train.computation_time": 0.01,
        "evaluation.eval_time": 0.005,
        "model.model_size_bytes": 1000,
        "checkpoint.checkpoint_folder": "spare",
        "checkpoint.num_checkpoints_read": 1,
        "profiling.logdir": "results/full/logdir",
        "output.folder": "results/full",
    }
    command("run", *words(full))
    for path in Path("results/full/logdir").rglob("*tfevents*"):
        path.unlink()
    shutil.rmtree("spare")

    shutil.copytree("datasets/tfrecord", "spare")
    damaged = min(Path("spare/train").iterdir())
    content = bytearray(damaged.read_bytes())
    content[-20] ^= 1
    damaged.write_bytes(content)
    command("run", "dataset.data_folder=spare", "output.folder=results/failed", status=1)
    shutil.rmtree("spare")

    endless = ["train.epochs=1000", "train.computation_time=0.1", "output.folder=results/interrupted"]
    marking = ["workflow.checkpoint=true", "model.model_size_bytes=100", "checkpoint.checkpoint_folder=spare"]
    interrupt("run", *many, *endless, *marking, when=lambda: any(Path("spare").glob("global*")))
    shutil.rmtree("spare")

    Path("results/stress").mkdir()
    stressed = dlio.stress([np.zeros((4, 10), np.uint8)] * 5, step_seconds=0.01)
    Path("results/stress/result.json").write_text(json.dumps(stressed.to_dict(), indent=2) + "\n")

    limited = ["reader.batch_size=1", "train.computation_time=0.02", "storage.added_latency=0.04"]
    command("capacity", many[0], *limited, "output.folder=results/capacity")

    Path("reports").mkdir()
    command("report", "results/plain", "--csv", "reports/runs.csv")


def write_sweeps():
    for name, config in {"half-done": SWEEP, "finished": FINISHED_SWEEP}.items():
        Path("sweeps", name).mkdir(parents=True)
        Path("sweeps", name, "sweep.yaml").write_text(config)
    line = ["sweep", "--config", "sweep.yaml"]
    runs = Path("sweeps/half-done/sweep/runs")

    def third_run_is_under_way():
        return any("Reusing" in log.read_text() for log in runs.glob("*/run.log"))

    interrupt(*line, cwd="sweeps/half-done", when=third_run_is_under_way)
    command(*line, cwd="sweeps/finished")
    shutil.rmtree("sweeps/finished/checkpoints")


def order_cases():
    """Yield the keys, the epoch and the counts of ranks. Several ranks are slow on few cores, so they take fewer."""
    files = {"reader.file_shuffle": "seed"}
    samples = {"reader.sample_shuffle": "seed", "reader.shuffle_size": 6}
    for access in ("stream", "indexed"):
        base = {"dataset.data_folder": "datasets/tfrecord-many", "reader.access": access, "reader.batch_size": 4}
        both = base | files | samples
        yield base, 0, [1, 2]
        yield base | files, 0, [1]
        yield base | samples, 0, [1]
        yield both, 0, [1, 2]
        yield both, 3, [1, 3]
        yield both | {"train.seed": 0}, 0, [1]
        yield both | {"train.seed": 2**31 + 5}, 1, [1, 2]
        yield both | {"train.seed_change_epoch": False}, 3, [1]
        yield both | {"reader.file_access": "shared" if access == "stream" else "multi"}, 1, [2, 3]
        yield both | {"reader.file_access": "collective"}, 1, [2]
        yield both | {"reader.read_threads": 3}, 0, [1]
        yield both | {"reader.drop_last": True}, 0, [1, 2]
        yield both | {"train.accelerators_per_rank": 2}, 0, [1, 2]
        yield both | {"dataset.data_folder": "datasets/hdf5-chunked"}, 0, [1]
        yield both | {"dataset.data_folder": "datasets/parquet"}, 0, [1]
    stream = {"dataset.data_folder": "datasets/tfrecord-many", "reader.batch_size": 4}
    yield stream | {"reader.interleave_files": 2}, 0, [1]
    yield stream | {"reader.sample_shuffle": "seed"}, 0, [1]
    yield stream | {"reader.sample_shuffle": "seed", "reader.shuffle_bytes": 400}, 0, [1]


def write_order():
    Path("order").mkdir()
    for ranks in (1, 2, 3):
        folder = Path(f"order/{ranks}-ranks")
        folder.mkdir()
        cases = [{"keys": keys, "epoch": epoch} for keys, epoch, counts in order_cases() if ranks in counts]
        save(folder / "cases.json", cases)
        program = [sys.executable, Path(__file__).with_name("order.py"), folder / "cases.json", folder]
        subprocess.run([*launcher(ranks), *program], check=True)
        for path in folder.iterdir():
            save(path, json.loads(path.read_text()))


def scrub():
    """Put neutral paths in place of this machine's."""
    neutral = {os.getcwd(): "/scratch", sys.prefix: "/opt/dlio", str(Path(dlio.__file__).parents[1]): "/opt/dlio/src"}
    for path in Path().rglob("*"):
        if path.suffix in (".json", ".log", ".yaml", ".csv"):
            content = path.read_bytes()
            for local, replacement in neutral.items():
                content = content.replace(local.encode(), replacement.encode())
            path.write_bytes(content)


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as cache:
        os.environ["XDG_CACHE_HOME"] = cache
        os.chdir(scratch)
        write_datasets()
        write_order()
        write_checkpoints()
        write_results()
        write_sweeps()
        scrub()
        shutil.copytree(scratch, target)
