"""The flags of DLIO's 2020 release, as workload keys."""

import argparse
from contextlib import closing
from typing import Any, NamedTuple

from dlio.compat.dlio_benchmark.workloads import DIALECT
from dlio.dataset.listing import Wanted, list_files
from dlio.errors import UsageError
from dlio.phases.locations import data_backend
from dlio.workload import Parameters, Workload, load_workload


class Flag(NamedTuple):
    """One of the flags, with the workload key that it sets."""

    short: str
    long: str
    key: str | None  # None where `_to_keys` gives the meaning
    default: Any  # as in 2020; a bool makes the flag a switch
    meaning: str


FLAGS = (
    Flag("-f", "--format", "dataset.format", "tfrecord", "tfrecord, hdf5, csv, npz or npy"),
    Flag(
        "-fa",
        "--file-access",
        "reader.file_access",
        "multi",
        "multi (whole files a rank), shared (one file) or collective",
    ),
    Flag("-cg", "--collective-groups", "reader.collective_groups", None, "groups for -fa collective; unset: hosts"),
    Flag("-nf", "--num-files", "dataset.num_files_train", 8, "files"),
    Flag("-sf", "--num-samples", "dataset.num_samples_per_file", 1024, "samples a file"),
    Flag("-rl", "--record-length", "dataset.record_length_bytes", 65536, "bytes a sample"),
    Flag("-bs", "--batch-size", "reader.batch_size", 1, "samples a step"),
    Flag("-e", "--epochs", "train.epochs", 1, "passes over the dataset"),
    Flag("-r", "--read-shuffle", "reader.file_shuffle", "off", "shuffle files: off, seed or random"),
    Flag("-m", "--memory-shuffle", "reader.sample_shuffle", "off", "shuffle samples: off, seed or random"),
    Flag("-ms", "--shuffle-size", "reader.shuffle_bytes", 1048576, "bytes in the shuffle buffer"),
    Flag("-rt", "--read-type", "reader.read_type", "on_demand", "on_demand, or memory to read only once"),
    Flag("-gd", "--generate-data", "workflow.generate_data", True, "generate the dataset"),
    Flag("-go", "--generate-only", None, False, "generate the dataset, keep it and stop"),
    Flag("-df", "--data-folder", "dataset.data_folder", "./data", "where the dataset is"),
    Flag("-of", "--output-folder", "output.folder", "./output", "where the result and checkpoints go"),
    Flag("-fp", "--file-prefix", "dataset.file_prefix", "img", "how the names of generated files begin"),
    Flag("-k", "--keep-files", "dataset.keep_files", False, "keep the files that this run generates"),
    Flag(
        "-p", "--profiling", "workflow.profiling", False, "write a trace, and run TensorBoard's and Darshan's profilers"
    ),
    Flag("-l", "--logdir", "profiling.logdir", "logdir", "where their files go"),
    Flag("-s", "--seed", "train.seed", 123, "decides the bytes and the shuffles"),
    Flag("-se", "--seed-change-epoch", "train.seed_change_epoch", False, "shuffle anew for each epoch"),
    Flag("-c", "--checkpoint", "workflow.checkpoint", False, "write checkpoints"),
    Flag("-sc", "--steps-checkpoint", "checkpoint.steps_between_checkpoints", 0, "steps between them; 0: epochs"),
    Flag("-ts", "--transfer-size", "reader.transfer_size", None, "the largest request, in bytes"),
    Flag("-tr", "--read-threads", "reader.read_threads", None, "threads that read"),
    Flag("-tc", "--computation-threads", "reader.computation_threads", None, "threads that decode"),
    Flag("-ct", "--computation-time", "train.computation_time", 0, "seconds a step"),
    Flag("-rp", "--prefetch", None, False, "apply -ps"),
    Flag("-ps", "--prefetch-size", "reader.prefetch_size", 0, "batches to read ahead, at least"),
    Flag("-ec", "--enable-chunking", "dataset.enable_chunking", False, "generate chunked HDF5"),
    Flag("-cs", "--chunk-size", "dataset.chunk_size", 0, "bytes a chunk; 0: one sample"),
    Flag("-co", "--compression", "dataset.compression", "none", "none, gzip, lzf, bz2, zip or xz"),
    Flag("-cl", "--compression-level", "dataset.compression_level", 4, "from 0 to 9"),
    Flag("-d", "--debug", "workflow.debug", False, "log at the debug level"),
)

# Without generation, these are found from the files unless they are given.
_FOUND = ("-f", "-nf", "-sf", "-rl")


def _switch(text: str) -> bool:
    if text.lower() not in ("y", "yes", "t", "true", "1", "n", "no", "f", "false", "0"):
        raise argparse.ArgumentTypeError(f"expected yes or no (y/n, true/false, 1/0), not {text!r}")
    return text.lower()[0] in "yt1"


def _to_keys(given: Parameters, overrides: Parameters) -> tuple[Parameters, list[str]]:
    """`given` holds the flags' values by their short names."""
    values = {flag.short: flag.default for flag in FLAGS} | given
    warnings = []
    if values["-go"] and not values["-gd"]:
        raise UsageError("-go 1 only generates and -gd 0 does not generate, so there is nothing to do.")
    if not values["-gd"]:
        values |= {short: None for short in _FOUND if short not in given}
        values["-k"] = given.get("-k", True)
    if str(values["-f"]).lower() == "hdf5_opt":
        values["-f"] = "hdf5"
    if not values["-rp"] and str(values["-ps"]) != "0":
        warnings.append("-ps has no effect without -rp 1.")
        values["-ps"] = 0
    if str(values["-sc"]) == "0":
        values["-sc"] = None
    if "-ms" not in given and "reader.shuffle_size" in overrides:
        values["-ms"] = None
    keys = {flag.key: values[flag.short] for flag in FLAGS if flag.key} | {"workflow.train": not values["-go"]}
    if values["-p"]:
        keys["profiling.profiler"] = "all"
    keys |= overrides
    workload = load_workload(None, keys, DIALECT)
    dataset = workload.dataset
    reader = workload.reader
    if workload.workflow.checkpoint:
        keys.setdefault("checkpoint.checkpoint_folder", workload.output.folder)
    indexed = reader.access == "indexed" or (reader.access is None and dataset.format in ("hdf5", "npz", "npy"))
    if "-ms" not in given and (reader.sample_shuffle == "off" or indexed):  # an unused default needs no warning
        keys["reader.shuffle_bytes"] = overrides.get("reader.shuffle_bytes")
    shared = str(given.get("-fa")).lower() == "shared"
    files = (dataset.num_files_train or _count_files(workload)) if shared else 1
    if files != 1:
        raise UsageError(
            f"-fa shared has all ranks read one file, but there are {files} (-nf). "
            "Give -nf 1, or use reader.file_access=shared to deal the samples of many files."
        )
    return keys, warnings


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Declare every flag. Its value is stored under its short name, and is None unless it is given."""
    for flag in FLAGS:
        is_switch = isinstance(flag.default, bool)
        default = "unset" if flag.default is None else flag.default
        if is_switch:
            default = "yes" if flag.default else "no"
        parser.add_argument(
            flag.short,
            flag.long,
            dest=flag.short,
            type=_switch if is_switch else str,
            metavar="y/n" if is_switch else "X",
            help=f"{flag.meaning} (default: {default})",
        )


def _count_files(workload: Workload) -> int:
    wanted = Wanted(workload.dataset.format, workload.dataset.split)
    with closing(data_backend(workload)) as backend:
        return len(list_files(backend, backend.catalog(lambda: None), wanted).paths)


def translate_flags(options: argparse.Namespace, overrides: Parameters) -> tuple[Parameters, list[str]]:
    """Return the keys that the parsed flags and the KEY=VALUE words stand for, and warnings."""
    given = {flag.short: value for flag in FLAGS if (value := getattr(options, flag.short)) is not None}
    try:
        return _to_keys(given, overrides)
    except UsageError as error:
        message = str(error)
        for flag in FLAGS:
            message = message.replace(f" for {flag.key}:", f" for {flag.short} ({flag.key}):")
        raise UsageError(message) from None
