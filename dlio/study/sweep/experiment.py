"""One planned run of a sweep."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from dlio.study.launch.keys import Launch
from dlio.workload import Parameters, Workload
from dlio.workload.keys.inference import inference_sections


@dataclass(frozen=True)
class RunPolicy:
    """Whether an experiment runs, and when it runs again."""

    action: Literal["run", "simulate", "skip", "disable"] = "run"  # to simulate is to print the command
    skip_reason: str | None = None
    rerun: Literal["never", "onfail", "always"] = "never"
    ignore_past_errors: bool = False  # run even if a smaller batch ran out of memory
    # Where the parameters ask for a container: the error if they name no image, and how to do without one.
    no_image_error: str | None = None
    no_container_remedy: str | None = None


@dataclass
class Experiment:
    """One run. If it has a `status`, no process is started for it, and `message` says why."""

    parameters: Parameters  # resolved, and without secrets
    setting: Callable[[str], Any]  # looks up any parameter, also a default that `parameters` leaves out
    # The parameters that the user wrote and that identify the run, so without random ones. It may hold secrets.
    identifying: Parameters = field(repr=False)
    policy: RunPolicy = RunPolicy()
    id: str = ""
    title: str = ""
    status: Literal["inactive", "skipped", "failed"] | None = None
    message: str | None = None
    log: str | None = None  # where a copy of its log goes
    workload: Workload = field(default_factory=Workload)
    launch: Launch = field(default_factory=Launch)
    environment: dict[str, str] = field(default_factory=dict, repr=False)

    @property
    def repeat(self) -> int:
        return int(self.parameters["sweep.repeat"])

    @property
    def keys(self) -> Parameters:
        """The workload, nested, without its defaults and its secrets."""
        keys = self.workload.to_json(with_defaults=False)
        if inference_sections(self.workload):  # Beside such a phase, the default is not to train.
            keys["workflow"]["train"] = self.workload.workflow.train
        return keys

    def fail(self, message: str) -> None:
        self.status = "failed"
        self.message = message


def digest(*parts: Any) -> str:
    """Return a short hash of JSON values. Stored ids come from it, so it must not change."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:16]
