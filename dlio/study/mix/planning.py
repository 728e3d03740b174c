"""From a command line's workloads and keys to the tenants of a mix, or a refusal before any of them has run."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import combinations
from pathlib import Path
from typing import Literal, NamedTuple

from dlio.errors import UsageError
from dlio.phases.locations import uses_data_folder
from dlio.storage import open_backend
from dlio.study.launch.keys import Launch, launch_from
from dlio.study.mix.protocol import Job
from dlio.workload import Parameters, Workload, WorkloadDialect, load_workload
from dlio.workload.keys import value_of
from dlio.workload.keys.checkpoint import runs_alone

MOST_TENANTS = 64
DEFAULT_SECONDS = 30.0
TRIAL = "trial"  # the stage in which a tenant only sets itself up

Kind = Literal["train", "checkpoint", "kv_cache", "model_load"]


class PlannedTenant(NamedTuple):
    """A workload, and how to start it."""

    name: str
    kind: Kind
    workload: Workload
    launch: Launch
    job: Job

    @property
    def has_long_rounds(self) -> bool:
        """Whether it can stop only after a whole checkpoint or load, and not after a step or a request."""
        return self.kind in ("checkpoint", "model_load")

    def job_for(self, stage: str, seconds: float) -> Job:
        """Return the job of one run. Each run has a live file of its own."""
        overrides = self.job.overrides | {"train.duration": seconds, "train.epochs": None, "kv_cache.duration": None}
        if stage == TRIAL:
            overrides |= {"output.live": None, "workflow.profiling": False}
        elif self.workload.output.live:
            live = Path(self.workload.output.live)
            overrides["output.live"] = str(live.with_name(f"{live.stem}-{self.name}-{stage}{live.suffix}"))
        return Job(self.job.source, overrides)


def tenant_names(sources: Sequence[str]) -> list[str]:
    """Name each after its preset or file. Those of one name are numbered by their places."""
    stems = [re.sub(r"\.(ya?ml|json)$", "", Path(source).name) for source in sources]
    counts = Counter(stems)
    names = [stem if counts[stem] == 1 else f"{stem}-{place}" for place, stem in enumerate(stems, 1)]
    return names if len(set(names)) == len(names) else [f"{stem}-{place}" for place, stem in enumerate(stems, 1)]


def _kind(workload: Workload) -> Kind:
    workflow = workload.workflow
    if workflow.replay:
        raise UsageError("a replay takes as long as its trace does, and is no tenant. `dlio imitate` makes one.")
    asked: dict[Kind, bool] = {
        "train": workflow.train,
        "checkpoint": runs_alone(workload),
        "kv_cache": workflow.kv_cache,
        "model_load": workflow.model_load,
    }
    kinds = [kind for kind, is_asked in asked.items() if is_asked]
    if not kinds:
        raise UsageError("it does not train, checkpoint, serve a KV cache or load a model, so nothing could slow it.")
    if kinds[1:]:
        raise UsageError(f"workflow.{kinds[0]} and workflow.{kinds[1]} would take turns. Make a workload of each.")
    return kinds[0]


def plan_tenant(name: str, source: str, keys: Parameters, dialect: WorkloadDialect) -> PlannedTenant:
    """`keys` are the workload's overrides and the `launch` keys."""
    try:
        launch = launch_from(keys)
        if launch.container:
            raise UsageError("a tenant cannot have a launch.container. Run the whole of `dlio mix` in the container.")
        job = Job(source, {key: value for key, value in keys.items() if not key.startswith("launch.")})
        workload = load_workload(*job, dialect)
        return PlannedTenant(name, _kind(workload), workload, launch, job)
    except UsageError as error:
        raise UsageError(f"{name}: {error}") from None


def _places(workload: Workload) -> Iterator[tuple[str, str]]:
    """Yield the key of each folder that a run uses, with what names that folder from anywhere.

    A KV cache's folder is left out, since each run makes its own inside it.
    """
    workflow = workload.workflow
    used = {
        "dataset.data_folder": uses_data_folder(workload),
        "checkpoint.checkpoint_folder": workflow.checkpoint,
        "model_load.folder": workflow.model_load,
    }
    for key in filter(used.get, used):
        place = value_of(workload, key)
        backend = open_backend(place, workload.storage, checkpoints=key.startswith("checkpoint."))
        yield key, f"{backend.endpoint()} {backend.resolved(backend.absolute(place))}"


def _writes_to(workload: Workload, key: str) -> bool:
    checkpoints = workload.workflow.train or bool(workload.checkpoint.num_checkpoints_write)
    return key == "checkpoint.checkpoint_folder" and checkpoints


def check_neighbours(tenants: Sequence[PlannedTenant]) -> list[str]:
    """Refuse tenants that could not run at once, and return warnings of what else they share."""
    warnings = []
    places = {tenant.name: set(_places(tenant.workload)) for tenant in tenants}
    for first, second in combinations(tenants, 2):
        both = f"{first.name} and {second.name} have the same"
        port = first.workload.monitor.prometheus_port
        if port and port == second.workload.monitor.prometheus_port:
            raise UsageError(f"{both} port. Give one its own, with {second.name}:monitor.prometheus_port=PORT.")
        for key, _ in sorted(places[first.name] & places[second.name]):
            remedy = f"Give one its own, with {second.name}:{key}=FOLDER."
            if _writes_to(first.workload, key) or _writes_to(second.workload, key):
                raise UsageError(f"{both} {key}, which only one run at a time can use. {remedy}")
            warnings.append(
                f"{both} {key}, so each may find in a cache what the other has read, or have it evicted. {remedy}"
            )
    return warnings
