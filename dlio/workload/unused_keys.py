"""Finds keys that were set but change nothing, so that none is ignored in silence."""

import os

from dlio.workload import times
from dlio.workload.evaluation import evaluated_epochs
from dlio.workload.keys import (
    UnusedKeyRule,
    changed,
    checkpoint,
    dataset,
    profiling,
    real_model,
    warnings_of_rules,
    with_defaults,
)
from dlio.workload.keys.dataset import SHAPING
from dlio.workload.keys.inference import INFERENCE_PHASES, inference_sections
from dlio.workload.keys.reader import LOADER_ACCESS, OPEN_PATTERN_KEYS
from dlio.workload.keys.storage import root_of
from dlio.workload.keys.train import EvaluationKeys
from dlio.workload.schema import Workload, declared_keys

_READING = (
    "reader.on_error",
    "reader.read_threads",
    "reader.interleave_files",
    "reader.transfer_size",
    *OPEN_PATTERN_KEYS,
    "reader.odirect",
    "reader.dont_use_mmap",
    "reader.queue_bytes",
    "reader.shuffle_size",
    "reader.shuffle_bytes",
    "reader.read_type",
    "reader.cache",
    "reader.verify",
    "reader.collective_groups",
    "reader.collective_gap_bytes",
    "storage.engine",
    "storage.added_latency",
    "storage.bandwidth_limit",
    "storage.mpiio_hints",
)
_GENERATING = ("dataset.generation_threads", "dataset.settle_seconds")
_SLOWING = ("storage.added_latency", "storage.bandwidth_limit")  # These slow a restore too.


def _restores(workload: Workload) -> bool:
    return workload.workflow.checkpoint and bool(workload.checkpoint.num_checkpoints_read)


def _write_limit_rule(workload: Workload) -> UnusedKeyRule:
    workflow = workload.workflow
    checkpoints = workflow.checkpoint and (workflow.train or workload.checkpoint.num_checkpoints_write)
    return not workflow.makes_dataset and not checkpoints, ("storage.write_bandwidth_limit",), "nothing is written"


def _shared_keys(workload: Workload) -> set[str]:
    """Return the keys that an inference phase heeds, whatever the rest of the run does."""
    return {key for section in inference_sections(workload).values() for key in section.shared_keys()}


def _with_inference(
    workload: Workload, rules: list[UnusedKeyRule], store_rules: list[UnusedKeyRule]
) -> list[UnusedKeyRule]:
    """Add the inference phases' own rules, and take the keys that they heed out of all but the stores' rules."""
    if not inference_sections(workload):
        return rules
    shared = _shared_keys(workload)
    rules = [
        rule if rule in store_rules else (rule[0], tuple(key for key in rule[1] if key not in shared), rule[2])
        for rule in rules
    ]
    own = [rule for section in inference_sections(workload).values() for rule in section.unused_key_rules(workload)]
    return own + rules  # The first rule that applies to a key gives the reason.


def unused_in_any_run(workload: Workload) -> list[str]:
    """Return warnings for the keys of long runs and of phases that are off. These do not depend on the dataset."""
    workflow = workload.workflow
    train = workload.train
    keys = workload.checkpoint
    alone = checkpoint.runs_alone(workload)
    served = inference_sections(workload)
    measures = workflow.train or alone or bool(served)
    has_rounds = workflow.train or alone or "model_load" in served
    rounds = train.epochs if workflow.train else alone and (keys.num_checkpoints_write or keys.num_checkpoints_read)
    rounds = max(rounds, workload.model_load.repeats if "model_load" in served else 0)
    following = ("train.duration", "output.live", "monitor.prometheus_port")
    rules: list[UnusedKeyRule] = [
        (not measures, following, "nothing is trained, checkpointed or served"),
        (workflow.train and bool(train.duration), ("train.epochs",), "train.duration is set"),
        (not has_rounds, ("train.between_epochs",), "the run has no epochs, checkpoints or loads"),
        (not train.duration and rounds < 2, ("train.between_epochs",), "the run has one epoch, checkpoint or load"),
        (workload.monitor.prometheus_port is None, ("monitor.prometheus_address",), "monitor.prometheus_port is unset"),
        (not workflow.makes_dataset, _GENERATING, "no dataset is generated"),
    ]
    for name in INFERENCE_PHASES:
        own = tuple(f"{name}.{key}" for key in type(getattr(workload, name)).declared)
        rules.append((name not in served, own, f"workflow.{name} is false"))
    return [*workload.dialect_warnings, *warnings_of_rules(workload, rules)]


def _has_default_data_folder(workload: Workload) -> bool:
    """Return whether the folder differs from its default only in that it was put below a root or in a bucket."""
    folder = workload.dataset.data_folder
    default = with_defaults(workload, "dataset.data_folder").dataset.data_folder
    return folder == os.path.join(root_of(workload.storage, [folder]) or "", default)


def _own_keys_instead(workload: Workload, unused: list[str]) -> str:
    """Name the keys of inference phases that do what some unused `reader` keys do for a training."""
    names = [key.removeprefix("reader.") for key in unused if key.startswith("reader.")]
    own = [
        f"{phase}.{name}"
        for phase, section in inference_sections(workload).items()
        for name in names
        if name in type(section).declared
    ]
    return f" Did you mean {', '.join(own)}?" if own else ""


def unused_without_training(workload: Workload, store_rules: list[UnusedKeyRule]) -> list[str]:
    """Return warnings for a run that does not train. `store_rules` come from its stores."""
    workflow = workload.workflow
    only_checkpoints = checkpoint.runs_alone(workload)
    prefixes = ["reader.", "train.", "evaluation.", "workflow.evaluation", "metric.exclude", "profiling."]
    prefixes += ["dataset.record_length_bytes_resize", *real_model.NETWORK_KEYS]
    prefixes += [key for key in _READING if key.startswith("storage.")]
    serves = bool(inference_sections(workload))
    used = ["train.seed", "train.duration", "train.between_epochs", *_GENERATING, *_shared_keys(workload)]
    if (only_checkpoints or serves) and not workflow.makes_dataset:
        prefixes.append("dataset.")
        used += ["dataset.data_folder"] * _has_default_data_folder(workload)
    else:
        used += ["reader.read_threads", "reader.file_access", "reader.prefetch_size", "train.seed_change_epoch"]
    rules = [*store_rules, _write_limit_rule(workload)]
    if workflow.kv_cache and not workflow.model_load:  # A load does generate its data, which is the model.
        rules.append((True, ("workflow.generate_data",), "nothing is trained, and a KV cache writes its own blocks"))
    if workflow.replay and not workflow.model_load:
        rules.append((True, ("workflow.generate_data",), "nothing is trained, and a replay makes its own files"))
    if only_checkpoints:
        rules = checkpoint.unused_key_rules(workload) + rules
        used += _SLOWING if _restores(workload) else ()
    else:
        prefixes += ["checkpoint.", "workflow.checkpoint"]
        rules += checkpoint.model_rules(workload) if serves else []
    rules = _with_inference(workload, rules, store_rules)
    if workflow.profiling:
        used.append("profiling.logdir")
    keys = (key for key, _ in declared_keys() if key.startswith(tuple(prefixes)) and key not in used)
    unused = changed(workload, *keys)
    warnings = warnings_of_rules(
        workload, [(applies, tuple(key for key in keys if key not in unused), why) for applies, keys, why in rules]
    )
    if unused:
        instead = _own_keys_instead(workload, unused)
        warnings.append(f"Nothing is trained, so these have no effect: {', '.join(unused)}.{instead}")
    return warnings


def without_reading(workload: Workload) -> tuple[Workload, list[str]]:
    """Return a synthetic workload with the keys of reading at their defaults, and a warning that names them."""
    reader = workload.reader
    preprocessing = ("reader.read_threads",) if reader.preprocess_time and not reader.computation_threads else ()
    restoring = _SLOWING if _restores(workload) else ()
    unused = changed(workload, *(key for key in _READING if key not in preprocessing + restoring))
    unused += ["reader.file_access"] * (reader.file_access == "collective")
    reset = with_defaults(workload, *unused)
    if reader.computation_threads and not reader.preprocess_time:
        unused.append("reader.computation_threads")
    if not workload.workflow.generate_data:
        unused += changed(workload, *(key for key in SHAPING if "record_dims" not in key and "type" not in key))
    return reset, [f"Nothing is read, so these have no effect: {', '.join(unused)}."] if unused else []


def _evaluation_rules(workload: Workload) -> list[UnusedKeyRule]:
    workflow = workload.workflow
    files = workload.dataset.num_files_eval
    keys = (*(f"evaluation.{name}" for name in EvaluationKeys.declared), "reader.batch_size_eval")
    never = workflow.evaluation and not evaluated_epochs(workload)
    late = workload.evaluation.eval_after_epoch > workload.train.most_epochs
    unused = not workflow.evaluation and not workflow.generate_data
    return [
        (not workflow.evaluation, keys, "workflow.evaluation is false"),
        (unused and bool(files), ("dataset.num_files_eval",), "workflow.evaluation is false"),
        (unused or files == 0, ("dataset.num_subfolders_eval",), "no file is evaluated or generated in valid/"),
        (never and late, ("workflow.evaluation",), "evaluation.eval_after_epoch is past the last epoch"),
        (never, ("workflow.evaluation",), "dataset.num_files_eval gives it no files"),
    ]


def unused_with_dataset(workload: Workload, store_rules: list[UnusedKeyRule], *, from_manifest: bool) -> list[str]:
    """Return a warning for each such key of a workload whose format and access are known.

    `store_rules` come from the stores that hold its files.
    """
    reader = workload.reader
    train = workload.train
    workflow = workload.workflow
    buffer = ("reader.shuffle_size", "reader.shuffle_bytes")
    collective = ("reader.collective_groups", "reader.collective_gap_bytes")
    shaped = bool(reader.transformed_record_dims)
    maps = workload.dataset.format == "mmap_indexed_binary" and not reader.dont_use_mmap
    loader_access = LOADER_ACCESS.get(reader.data_loader or "", reader.access)
    rules = dataset.unused_key_rules(workload, from_manifest=from_manifest)
    if workflow.train:
        rules += [
            *real_model.unused_key_rules(workload),
            (reader.access != loader_access, ("reader.data_loader",), "reader.access is set"),
            (reader.access == "indexed", (*buffer, "reader.interleave_files"), "reader.access is indexed"),
            (reader.sample_shuffle == "off", buffer, "reader.sample_shuffle is off"),
            (not train.overlap, ("reader.queue_bytes",), "train.overlap is false"),
            (
                not real_model.takes_time(workload) and not workload.evaluation.eval_time,
                ("train.compute",),
                "a step takes no time",
            ),
            *_evaluation_rules(workload),
            *(rule for time in times.TIMES for rule in times.unused_key_rules(workload, time)),
            (shaped, ("dataset.record_length_bytes_resize",), "reader.transformed_record_dims is set"),
            (not shaped, ("reader.transformed_record_element_type",), "reader.transformed_record_dims is not set"),
            (True, ("reader.multiprocessing_context",), "readers are threads, and a DataLoader's workers are forked"),
            *checkpoint.unused_key_rules(workload),
            (reader.file_access != "collective", collective, "reader.file_access is not collective"),
            (workload.storage.engine != "mpiio", ("storage.mpiio_hints",), "storage.engine is not mpiio"),
            (workload.storage.engine != "pread", OPEN_PATTERN_KEYS, "storage.engine is not pread"),
            (maps, OPEN_PATTERN_KEYS, "the files are mapped"),
            (workload.dataset.num_samples_per_file != 1, ("reader.leading_reads",), "a file has several samples"),
            *store_rules,
            _write_limit_rule(workload),
            *profiling.unused_key_rules(workload),
        ]
        if reader.prefetch_size:
            rules += [
                (not train.overlap, ("reader.prefetch_size",), "train.overlap is false"),
                (reader.queue_bytes is not None, ("reader.prefetch_size",), "reader.queue_bytes is set"),
            ]
        rules = _with_inference(workload, rules, store_rules)
    return warnings_of_rules(workload, rules)
