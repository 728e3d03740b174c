"""What a draft would do: a workload's plan, a sweep's experiments, or the hosts of a file of computers."""

import os
from collections.abc import Iterator
from pathlib import Path

from dlio.api import load_workload
from dlio.cli.plan_summary import plan_rows
from dlio.compat.dli.hosts_xml import read_computers
from dlio.documents import Json
from dlio.errors import DlioError, UsageError
from dlio.planner.models import RunPlan
from dlio.report.record import dig
from dlio.storage.file_system.folders import free_bytes
from dlio.units import format_bytes
from dlio.web import documents
from dlio.web.drafts import Draft
from dlio.web.launching import launch_of
from dlio.web.subcommands import Commands
from dlio.web.yaml_editing import on_one_line
from dlio.workload.keys import value_of

_MOST_EXPERIMENTS_SHOWN = 200
_MEASURING = "A run is being measured. Planning reads the dataset's folders and indexes, which could disturb it."
_TEST_COLUMNS = {
    "dli.model": "Model",
    "dli.framework": "Framework",
    "dli.device": "Device",
    "reader.batch_size": "Batch",
    "dli.mode": "Mode",
}
# The folder that each switch of `workflow` has a run use.
_FOLDERS = {
    "train": "dataset.data_folder",
    "evaluation": "dataset.data_folder",
    "generate_data": "dataset.data_folder",
    "checkpoint": "checkpoint.checkpoint_folder",
    "kv_cache": "kv_cache.folder",
    "model_load": "model_load.folder",
    "replay": "replay.folder",
}


def _free_space(root: Path, workload: Json) -> Iterator[str]:
    keys = dict.fromkeys(key for switch, key in _FOLDERS.items() if workload["workflow"][switch])
    for key in keys:
        folder = dig(workload, key)
        if "://" not in folder:
            yield f"{format_bytes(free_bytes(root / os.path.expanduser(folder)))} in {folder}"


def stores_of(root: Path, draft: Draft) -> list[str]:
    """Return the URLs that planning a workload may contact, with the servers that it names for them."""
    with documents.temporary_file(draft.name, documents.portable_bytes(root, draft.name, draft.text)) as file:
        workload = load_workload(file)
    places = [value_of(workload, key) for switch, key in _FOLDERS.items() if getattr(workload.workflow, switch)]
    urls = [place for place in dict.fromkeys(places) if "://" in place]
    servers = [*workload.storage.storage_options.endpoints, *workload.storage.checkpoint_options.endpoints]
    return [*urls, *servers] if urls else []


def _plan(commands: Commands, draft: Draft) -> Json:
    data = documents.portable_bytes(commands.root, draft.name, draft.text)
    ranks = launch_of(draft.options).ranks
    with documents.temporary_file(draft.name, data) as file:
        planned = RunPlan.from_json(commands.answer("plan", [f"--ranks={ranks}"], [str(file)]))
    rows = plan_rows(planned)
    if free := "; ".join(_free_space(commands.root, planned.workload)):
        rows.append(("Free space", free))
    return {"rows": rows, "warnings": planned.warnings}


def _unasked_plan(commands: Commands, draft: Draft) -> Json:
    """Plan only if that disturbs no run, and sends credentials to no server that the user has not agreed to."""
    stores = stores_of(commands.root, draft)
    reasons = [_MEASURING] if commands.job_is_running() else []
    if not set(stores) <= set(draft.stores):
        reasons.append(f"Planning contacts {', '.join(stores)}, with your credentials.")
    if reasons:
        return {"held": " ".join(reasons)}
    yielding = commands._replace(is_abandoned=lambda: commands.is_abandoned() or commands.job_is_running())
    try:
        return _plan(yielding, draft)
    except DlioError:
        if commands.job_is_running():
            return {"held": _MEASURING}
        raise


def _cell(value: object) -> str:
    return "" if value is None else value if isinstance(value, str) else on_one_line(value)


def _experiments(commands: Commands, draft: Draft) -> Json:
    if not draft.is_xml:
        documents.check_sweep(commands.root, draft.name, draft.text)
    with documents.temporary_file(draft.name, draft.text.encode(errors="replace")) as file:
        planned = commands.answer("sweep", ["--dry-run", f"--config={file}"])
    experiments = planned["experiments"]
    columns = list(_TEST_COLUMNS if draft.is_xml else planned["variables"])
    for name in ("workload", "sweep.repeat", "exp.status"):
        if name not in columns and len({str(one.get(name)) for one in experiments}) > 1:
            columns.append(name)
    shown = experiments[:_MOST_EXPERIMENTS_SHOWN]
    return {
        "count": len(experiments),
        "columns": [_TEST_COLUMNS.get(name, name) if draft.is_xml else name for name in columns],
        "experiments": [[_cell(experiment.get(name)) for name in columns] for experiment in shown],
        "warnings": [text.replace(str(file), draft.name) for text in planned["warnings"]],
    }


def _hosts(draft: Draft) -> Json:
    warnings: list[str] = []
    hosts = read_computers(draft.text, draft.name, warnings)
    rows = [(host.name, "in a container" if host.in_container else "on the host itself") for host in hosts]
    return {"rows": rows, "warnings": warnings}


def preview(commands: Commands, draft: Draft, *, is_asked: bool) -> Json:
    """A draft that cannot run is the usual state of an edit, so its error is a part of the answer."""
    try:
        if draft.kind == "workload":
            return _plan(commands, draft) if is_asked else _unasked_plan(commands, draft)
        if draft.kind in ("sweep", "tests"):
            return _experiments(commands, draft)
        return _hosts(draft) if draft.kind in ("deploy", "remote") else {}
    except UsageError as error:
        return {"error": str(error)}
