"""Runs a sweep on one other host: deploys dlio there, starts it, and copies its runs back."""

import json
import os
import re
import shutil
import tarfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path

from dlio.errors import DlioError, UsageError, gist
from dlio.meters.progress import log
from dlio.redaction import redact
from dlio.study.launch.deploying import deploy_image, deploy_package
from dlio.study.launch.hosts import Host
from dlio.study.launch.ssh import SshConnection
from dlio.study.sweep.config import Sweep, SweepOptions, load_sweep
from dlio.study.sweep.documents import HOST_KEY, ReportedRun, StoredRun, SweepResult
from dlio.study.sweep.experiment import digest
from dlio.study.sweep.folder import parse_document, read_run, reset_run_folder, write_stored
from dlio.study.sweep.input_files import input_files
from dlio.study.sweep.names import policy_names
from dlio.study.sweep.translators import SweepTranslators
from dlio.workload import Parameters

_OWN_NAMES = ("config", "sweep", "image.sif")
# -P, -V and -E may hold secrets, so they reach a host in a private file, and stay off its command lines.
_VALUES_FILE = "config/values.json"
_WITH_VALUES = (
    "import json, pathlib, sys; from dlio.cli import main; "
    f"path = pathlib.Path({_VALUES_FILE!r}); sys.argv += json.loads(path.read_text()); path.unlink(); sys.exit(main())"
)

_SECTIONS_OF_NO_EXPERIMENT = ("output", "table", "time_limit")


@dataclass(frozen=True)
class Deployment:
    """How to reach the hosts, and what to put there."""

    hosts: str
    ssh: Sequence[str]
    host_python: str
    host_folder: str
    extra: Sequence[str]
    send: Sequence[Path]
    image: Path | None

    def __post_init__(self) -> None:
        if not self.ssh or not self.host_python or not self.host_folder:
            raise UsageError("--ssh, --host-python and --host-folder cannot be empty.")
        for path in (*self.send, *filter(None, [self.image])):
            if not os.access(path, os.R_OK):
                raise UsageError(f"cannot read {path}, which is to go to the hosts.")
        if self.image and not self.image.is_file():
            raise UsageError(f"--image takes a .sif, or what `docker save` wrote, and {self.image} is not a file.")
        self.sent()

    def sent(self) -> dict[str, Path]:
        """Return what `send` names, by its name in the sweep's folder on a host."""
        named: dict[str, Path] = {}
        for path in self.send:
            if (name := os.path.basename(os.path.abspath(path))) in (*named, *_OWN_NAMES):
                other = named.get(name, f"dlio's own {name}")
                raise UsageError(f"on a host, {path} would take the place of {other}. Send it under another name.")
            named[name] = path
        return named


class RemoteSweep:
    """One host's sweep. After `execute` it has a `result` or an `error`, or neither if it was interrupted."""

    def __init__(
        self,
        host: Host,
        config: str | None,
        options: SweepOptions,
        deployment: Deployment,
        translators: SweepTranslators,
    ) -> None:
        self.host = host
        self._config = config
        self._options = options
        self._deployment = deployment
        self._translators = translators
        self._slug = re.sub(r"[^\w.-]", "_", host.name)
        self.sweep, self.warnings = load_sweep(config or {}, translators, options)
        if not (config or options.workload or options.parameters or options.variables or options.extensions):
            raise UsageError(f"there is nothing to run on {host.name}. Name a file, or give values with -P and -V.")
        self._files, self._file_arguments = input_files(config, self.sweep, ".")
        asked = {name: value for name, value in self.sweep.to_json().items() if name not in _SECTIONS_OF_NO_EXPERIMENT}
        for name in policy_names(translators.parameters):
            asked["parameters"].pop(name, None)
        self.request = digest(self._files, asked)  # equal for the same experiments
        self._folder = Path(self.sweep.output)
        self.connection = SshConnection(host, deployment.ssh, self._folder / "hosts" / f"{self._slug}.txt")
        self.result: SweepResult | None = None
        self.error: str | None = None
        self._container_keys = self._keys_for_container()

    def _keys_for_container(self) -> Parameters:
        image = self._deployment.image
        if image and "launch.image" in self.sweep.parameters | self.sweep.variables:
            raise UsageError("--image and launch.image both name the image to run in. Leave one out.")
        keys: Parameters = {}
        if image or self.host.in_container:
            keys["launch.container"] = "apptainer" if image and image.suffix == ".sif" else "docker"
        if self.host.mounts and (keys or "launch.container" in self.sweep.parameters):
            keys["launch.mounts"] = self.host.mounts
        elif self.host.mounts:
            self.warnings.append("The hosts' dataset and model folders are for a container, and there is none.")
        return keys

    def _deployed_options(self, image: str) -> SweepOptions:
        """Return the options, with the keys that the deployment implies and the user has not set."""
        keys = self._container_keys | ({"launch.image": image} if image else {})
        keys = {key: value for key, value in keys.items() if key not in self.sweep.parameters | self.sweep.variables}
        return replace(self._options, parameters=keys | self._options.parameters)

    def as_deployed(self) -> Sweep:
        """Return the sweep as the host will see it."""
        options = self._deployed_options(str(self._deployment.image or ""))
        return load_sweep(self._config or {}, self._translators, options)[0]

    def execute(self, package: Mapping[str, bytes], folder_name: str) -> None:
        """Install `package` on the host, and run the sweep there in a folder of that name."""
        try:
            self.result = self._run(package, folder_name)
        except (DlioError, OSError, ValueError, tarfile.TarError) as error:
            if not self.connection.ended:
                self.error = f"{gist(error)}."

    def _run(self, package: Mapping[str, bytes], folder_name: str) -> SweepResult:
        deployment = self._deployment
        connection = self.connection
        if self.host.system != "linux":
            raise DlioError(f"dlio runs on Linux, and its OS is {self.host.system}.")
        home = f"{self.host.folder or deployment.host_folder}/{self._slug}"  # hosts may share a file system
        folder = f"{home}/{folder_name}"
        log.info("%s: deploying to %s.", self.host.name, folder)
        python = deploy_package(connection, home, package, deployment.host_python, deployment.extra)
        connection.send(folder, {**self._files, **deployment.sent()})
        image = ""
        if deployment.image:
            engine = (self._container_keys | self.sweep.parameters)["launch.container"]
            image = deploy_image(connection, folder, deployment.image, str(engine))
        options = self._deployed_options(image)
        connection.send(folder, {_VALUES_FILE: json.dumps(_value_arguments(options)).encode()})
        plain = {"workload": options.workload, "repeats": options.repeats, "time-limit": options.time_limit}
        line = [f"../{python}", "-c", _WITH_VALUES, "sweep"]
        line += [f"--{flag}={value}" for flag, value in plain.items() if value is not None]
        line += ["--live"] if options.live else []
        line += [*self._file_arguments, "--output=sweep", "--table=", "--json"]
        with connection.call(folder, *line, good_statuses=(0, 1)) as printed:
            answer = json.loads(printed.read() or "{}")
        if "runs" not in answer:
            raise DlioError(answer.get("error") or f"its sweep ended with no answer. See {connection.log_path}.")
        result = parse_document(answer, SweepResult)
        return replace(result, folder=f"{folder}/sweep", runs=self._fetch(f"{folder}/sweep/runs", result.runs))

    def _fetch(self, remote_folder: str, runs: list[ReportedRun]) -> list[ReportedRun]:
        """Copy the runs that are not here yet, and return all under their local ids, which end in the host's name."""
        local_runs = []
        wanted = {}  # by the id on the host
        for run in runs:
            if not re.fullmatch(r"\w+", run.id):
                raise ValueError(f"a run named {run.id!r}")
            parameters = run.parameters | {HOST_KEY: self.host.name}
            local = replace(run, id=f"{run.id}-{self._slug}", parameters=parameters, log=None)
            local_runs.append(local)
            has_a_folder = run.command or run.status != "ok"  # otherwise the host knew of it only from a log
            if has_a_folder and _attempt_of(read_run(self._folder / "runs" / local.id)) != _attempt_of(local):
                wanted[run.id] = local
        if wanted:
            self._copy_runs(remote_folder, wanted)
        return local_runs

    def _copy_runs(self, remote_folder: str, runs: Mapping[str, ReportedRun]) -> None:
        folders = {remote_id: self._folder / "runs" / run.id for remote_id, run in runs.items()}
        begun = set()
        for name, content in self.connection.files(remote_folder, list(runs)):
            if name.parts[1:] and name.parts[0] in runs and name.parts[1:] != ("run.json",):
                run_folder = folders[name.parts[0]]
                if run_folder not in begun:
                    begun.add(run_folder)
                    reset_run_folder(run_folder)
                path = run_folder.joinpath(*name.parts[1:])
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("wb") as file:
                    shutil.copyfileobj(content, file)
        for remote_id, run in runs.items():  # last, since a run.json marks its run as whole
            stored = StoredRun(**{field.name: getattr(run, field.name) for field in fields(StoredRun)})
            write_stored(folders[remote_id] / "run.json", stored)


def _value_arguments(options: SweepOptions) -> list[str]:
    arguments = [f"-P{key}={json.dumps(value)}" for key, value in options.parameters.items()]
    arguments += [f"-V{key}={json.dumps(value)}" for key, value in options.variables.items()]
    return arguments + [f"-E{json.dumps(extension)}" for extension in options.extensions]


def _attempt_of(run: StoredRun | None) -> object:
    """Return what tells one attempt from another, however its secrets were masked."""
    return run and [redact(value) for value in (run.id, run.status, run.cause, run.message, run.seconds)]
