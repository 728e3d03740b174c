"""One run's process: its command, its time limit, and how it ended."""

import math
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import yaml

from dlio.errors import UsageError
from dlio.meters.logfile import LogFile
from dlio.redaction import redact
from dlio.storage import open_backend
from dlio.study.launch import supervisor
from dlio.study.launch.argv import command_line
from dlio.study.launch.binding import launcher_environment
from dlio.study.launch.keys import DOCKERS
from dlio.study.sweep.documents import Cause, StoredRun
from dlio.study.sweep.environment import SecretEnvironment, secret_environment
from dlio.study.sweep.experiment import Experiment
from dlio.study.sweep.folder import read_result
from dlio.study.sweep.output import OutputRelay
from dlio.study.sweep.resuming import new_run
from dlio.units import format_seconds
from dlio.workload import Workload, WorkloadDialect
from dlio.workload.keys.inference import inference_sections

_SHUTDOWN_SECONDS = supervisor.GRACE_SECONDS + 10
_KILLED = (9, 15, 130, 137, 143)  # exit statuses after a signal: mpiexec gives its number, a shell adds 128


def _folders_to_mount(workload: Workload) -> dict[str, bool]:
    """Return the folders that a container must see, each with whether the run writes there."""
    workflow = workload.workflow
    model_files = (os.path.expanduser(name or "") for name in (workload.model.name, workload.model.weights))
    folders = dict.fromkeys(map(os.path.dirname, model_files), False)
    folders[re.sub(r"[^/]*[*?[].*", "", workload.dataset.data_folder)] = False
    if workflow.makes_dataset:
        folders[workload.dataset.data_folder] = True
    if workflow.checkpoint:
        folders[workload.checkpoint.checkpoint_folder] = True
    for keys in inference_sections(workload).values():
        folders |= dict.fromkeys(keys.input_files(), False) | {keys.folder: keys.writes()}
    if workflow.profiling:
        folders[workload.profiling.logdir] = True
    # A path that means the same on every host, such as an object's, also does in a container, and needs no mount.
    local = [path for path in folders if not open_backend(path, workload.storage).same_on_every_host]
    return {path: folders[path] for path in local if folders[path] or os.path.exists(path)}


def command(experiment: Experiment, run_folder: Path, dialect: WorkloadDialect) -> list[str]:
    """Return the command line that runs an experiment."""
    if experiment.policy.no_image_error and not experiment.launch.container:
        raise UsageError(experiment.policy.no_image_error)
    secrets = secret_environment(experiment, dialect)
    arguments = ["run", str(run_folder.absolute() / "workload.yaml")]
    mounted = _folders_to_mount(experiment.workload) if experiment.launch.container else {}
    return command_line(secrets.launch, arguments, [run_folder, *mounted], secrets.public)


def _prepare(experiment: Experiment, secrets: SecretEnvironment, run_folder: Path, program: str) -> None:
    if not shutil.which(program):
        remedy = experiment.policy.no_container_remedy or "choose another in the launch keys"
        raise UsageError(f"{program} is not installed. Install it, or {remedy}.")
    if experiment.launch.container:
        for path, writes in _folders_to_mount(experiment.workload).items():
            if writes:
                os.makedirs(path, exist_ok=True)
    keys = secrets.keys
    keys.setdefault("output", {})["folder"] = str(run_folder.absolute())
    (run_folder / "workload.yaml").write_text(yaml.safe_dump(keys, sort_keys=False))


def _memory_kills() -> int:
    """Return how many processes the kernel has ended for want of memory."""
    with suppress(OSError):
        return sum(map(int, re.findall(r"(?m)^oom_kill (\d+)", Path("/proc/vmstat").read_text())))
    return 0


def _wait(
    experiment: Experiment, line: list[str], variables: dict[str, str], lock: int, output: OutputRelay
) -> int | None:
    """Run the command with `variables` added to its environment. Return the exit status, or None at the time limit.

    The supervisor ends the run when its input closes, which happens however the sweep ends.
    """
    if experiment.launch.container not in DOCKERS:  # their command line has the supervisor inside the container
        line = [sys.executable, "-I", "-S", supervisor.__file__, *line]
    with subprocess.Popen(
        line,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=launcher_environment(experiment.launch, experiment.environment) | variables,
        start_new_session=True,
        pass_fds=[lock],
    ) as process:
        try:
            return output.relay(process, experiment.setting("sweep.time_limit") or math.inf)
        finally:
            assert process.stdin
            process.stdin.close()
            output.relay(process, _SHUTDOWN_SECONDS)
            process.kill()
            output.finish()


def execute(
    experiment: Experiment, run_folder: Path, dialect: WorkloadDialect, lock: int, log_file: LogFile
) -> StoredRun:
    """Run an experiment in its folder, and return how it ended. The process inherits the descriptor `lock`."""
    secrets = secret_environment(experiment, dialect)
    try:
        line = command(experiment, run_folder, dialect)
        _prepare(experiment, secrets, run_folder, line[0])
    except UsageError as error:
        return new_run(experiment, "failed", str(error))
    began = time.monotonic()
    kills = _memory_kills()
    log_file.write(f"\n$ {shlex.join(redact(line))}\n\n")
    output = OutputRelay(log_file)
    status = _wait(experiment, line, secrets.private, lock, output)
    run = replace(new_run(experiment, "ok"), command=line, seconds=round(time.monotonic() - began, 3))
    result = read_result(run_folder)
    reported = result.status if result else None
    if status == 0 and reported == "ok":
        return run
    cause: Cause
    if status is None:
        cause = "time_limit"
        message = f"it passed its time limit of {format_seconds(experiment.setting('sweep.time_limit'))}."
    elif reported == "failed" or abs(status) not in _KILLED:
        explanation = (result and result.error) or output.error
        message = explanation or f"it ended with status {status}: {output.last_line[:300]}"
        cause = "memory" if re.search("out of memory|not fit in memory", message) else "error"
    elif _memory_kills() > kills:
        cause = "memory"
        message = "the kernel killed it, out of memory."
    else:
        cause = "killed"
        message = f"it was ended from outside, with status {status}."
    return replace(run, status="failed", cause=cause, message=message)
