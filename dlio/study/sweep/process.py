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
from pathlib import Path
from typing import Any

import yaml

from dlio.errors import UsageError
from dlio.meters.logfile import LogFile
from dlio.redaction import redact
from dlio.study.launch import supervisor
from dlio.study.launch.argv import command_line
from dlio.study.launch.binding import launcher_environment
from dlio.study.launch.keys import DOCKERS
from dlio.study.sweep.environment import secret_environment
from dlio.study.sweep.folder import read_json
from dlio.study.sweep.output import Output
from dlio.study.sweep.planning import Experiment
from dlio.units import format_seconds
from dlio.workload import Workload
from dlio.workload.keys.storage import scheme_of

Document = dict[str, Any]

_PATIENCE_SECONDS = 30  # more than the tether gives a run to end
_KILLED = (9, 15, 130, 137, 143)  # as mpiexec gives a signal, and as a shell does


def _folders(workload: Workload) -> dict[str, bool]:
    """Return those that a container must see, and whether the run writes there."""
    workflow = workload.workflow
    model = os.path.expanduser(workload.model.name or "")
    folders = {os.path.dirname(model): False, re.sub(r"[^/]*[*?[].*", "", workload.dataset.data_folder): False}
    folders |= {workload.dataset.data_folder: True} if workflow.generate_data else {}
    folders |= {workload.checkpoint.checkpoint_folder: True} if workflow.checkpoint else {}
    folders |= {workload.profiling.logdir: True} if workflow.profiling else {}
    return {
        path: writes for path, writes in folders.items() if not scheme_of(path) and (writes or os.path.exists(path))
    }


def command(one: Experiment, place: Path) -> list[str]:
    if one.setting("exp.docker") and not one.launch.container:
        raise UsageError("exp.docker is true, and exp.docker_image names no image. Name one, or set exp.docker=false.")
    given = secret_environment(one)
    arguments = ["run", str(place.absolute() / "workload.yaml")]
    return command_line(given.launch, arguments, [place, *_folders(one.workload)], given.public)


def _prepare(one: Experiment, place: Path, line: list[str]) -> None:
    if not shutil.which(line[0]):
        remedy = "set exp.docker=false" if one.setting("exp.docker") else "choose another in the launch keys"
        raise UsageError(f"{line[0]} is not installed. Install it, or {remedy}.")
    for path, writes in _folders(one.workload).items() if one.launch.container else ():
        if writes:
            os.makedirs(path, exist_ok=True)
    keys = secret_environment(one).keys
    keys.setdefault("output", {})["folder"] = str(place.absolute())
    (place / "workload.yaml").write_text(yaml.safe_dump(keys, sort_keys=False))


def _memory_kills() -> int:
    """Return how many processes the kernel has ended for want of memory."""
    with suppress(OSError):
        return sum(map(int, re.findall(r"(?m)^oom_kill (\d+)", Path("/proc/vmstat").read_text())))
    return 0


def _wait(one: Experiment, line: list[str], lock: int, output: Output) -> int | None:
    """Return the exit status, or None at the time limit.

    The process ends when its input closes, which happens however the sweep ends. Docker's is tethered inside.
    """
    tethered = line if one.launch.container in DOCKERS else [sys.executable, "-I", "-S", supervisor.__file__, *line]
    with subprocess.Popen(
        tethered,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=launcher_environment(one.launch, one.environment) | secret_environment(one).private,
        start_new_session=True,
        pass_fds=[lock],
    ) as process:
        try:
            return output.relay(process, one.setting("sweep.time_limit") or math.inf)
        finally:
            assert process.stdin
            process.stdin.close()
            output.relay(process, _PATIENCE_SECONDS)
            process.kill()
            output.finish()


def execute(one: Experiment, place: Path, lock: int, log_file: LogFile) -> Document:
    """Run an experiment in its folder, and return the fields of `run.json` that tell how it went."""
    try:
        line = command(one, place)
        _prepare(one, place, line)
    except UsageError as error:
        return {"status": "failed", "cause": "error", "message": str(error)}
    began = time.monotonic()
    kills = _memory_kills()
    log_file.write(f"\n$ {shlex.join(redact(line))}\n\n")
    output = Output(log_file)
    status = _wait(one, line, lock, output)
    ran = {"command": line, "seconds": round(time.monotonic() - began, 3)}
    result = read_json(place / "result.json")
    if status == 0 and result.get("status") == "ok":
        return ran | {"status": "ok"}
    if status is None:
        cause = "time_limit"
        message = f"it passed its time limit of {format_seconds(one.setting('sweep.time_limit'))}."
    elif result.get("status") == "failed" or abs(status) not in _KILLED:
        message = result.get("error") or output.error or f"it ended with status {status}: {output.last_line[:300]}"
        cause = "memory" if re.search("out of memory|not fit in memory", message) else "error"
    elif _memory_kills() > kills:
        cause = "memory"
        message = "the kernel killed it, out of memory."
    else:
        cause = "killed"
        message = f"it was ended from outside, with status {status}."
    return ran | {"status": "failed", "cause": cause, "message": message}
