"""One sweep on each of several hosts, at the same time, gathered into one sweep's folder here."""

import json
import os
import re
import shutil
import tarfile
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dlio.errors import DlioError, UsageError, failed, gist
from dlio.meters.progress import log
from dlio.redaction import redact
from dlio.study.launch.deploying import deploy_image, deploy_package
from dlio.study.launch.hosts import Host, read_hosts
from dlio.study.launch.package import package_files
from dlio.study.launch.ssh import Remote
from dlio.study.launch.url_files import check_destination, shown
from dlio.study.preflight import foresee
from dlio.study.sweep.config import Sweep, load_sweep
from dlio.study.sweep.folder import VERSION, fresh, locked, read_json, write_json
from dlio.study.sweep.input_files import parcel
from dlio.study.sweep.planning import STEERING, Experiment, digest, plan
from dlio.study.sweep.running import COUNTS
from dlio.study.sweep.table import recognise_table, write_table

Document = dict[str, Any]

_HOST_KEY = "sweep.host"
_OWN_NAMES = ("config", "sweep", "image.sif")
# -P, -V and -E may hold secrets, so they reach a host in a private file, and stay off its command lines.
_VALUES_FILE = "config/values.json"
_WITH_VALUES = (
    "import json, pathlib, sys; from dlio.cli import main; "
    f"path = pathlib.Path({_VALUES_FILE!r}); sys.argv += json.loads(path.read_text()); path.unlink(); sys.exit(main())"
)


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


def _outline(run: Document) -> Document:
    """Return what tells one attempt from another, however its secrets were masked."""
    return {field: redact(run.get(field)) for field in ("id", "status", "cause", "message", "seconds")}


class _HostSweep:
    """One host's part."""

    def __init__(self, host: Host, config: str | None, changes: Mapping[str, Any], how: Deployment) -> None:
        self.host = host
        self._how = how
        self._changes = changes
        self.slug = re.sub(r"[^\w.-]", "_", host.name)
        self._config = config
        self.sweep, self.warnings = load_sweep(config or {}, **changes)
        if not config and not any(changes[name] for name in ("workload", "parameters", "variables", "extensions")):
            raise UsageError(f"there is nothing to run on {host.name}. Name a file, or give values with -P and -V.")
        self._files, self._arguments = parcel(config, self.sweep, ".")
        steering: Document = {"output": True, "table": True, "time_limit": True, "parameters": set(STEERING)}
        self.request = digest(self._files, self.sweep.model_dump(exclude=steering))
        self._folder = Path(self.sweep.output)
        self.remote = Remote(host, how.ssh, self._folder / "hosts" / f"{self.slug}.txt")
        self.answer: Document = {"status": "interrupted", "error": None}

        if how.image and "launch.image" in self.sweep.parameters | self.sweep.variables:
            raise UsageError("--image and launch.image both name the image to run in. Leave one out.")
        self._keys: Document = {}
        if how.image or host.in_container:
            self._keys["launch.container"] = "apptainer" if how.image and how.image.suffix == ".sif" else "docker"
        if host.mounts and (self._keys or "launch.container" in self.sweep.parameters):
            self._keys["launch.mounts"] = host.mounts
        elif host.mounts:
            self.warnings.append("DatasetFolder and ModelFolder are for a container, and there is none.")

    def _options(self, image: str) -> Document:
        """The command line's sections, with the keys that the deployment implies and the user has not set."""
        keys = self._keys | ({"launch.image": image} if image else {})
        keys = {key: value for key, value in keys.items() if key not in self.sweep.parameters | self.sweep.variables}
        return {**self._changes, "parameters": keys | self._changes["parameters"]}

    def as_deployed(self) -> Sweep:
        return load_sweep(self._config or {}, **self._options(str(self._how.image or "")))[0]

    def _sweep(self, package: Mapping[str, bytes], name: str) -> None:
        how = self._how
        remote = self.remote
        if self.host.system != "linux":
            raise DlioError(f"dlio runs on Linux, and its OS is {self.host.system}.")
        home = f"{self.host.folder or how.host_folder}/{self.slug}"  # hosts may share a file system
        log.info("%s: deploying to %s.", self.host.name, folder := f"{home}/{name}")
        python = deploy_package(remote, home, package, how.host_python, how.extra)
        remote.send(folder, {**self._files, **how.sent()})
        engine = (self._keys | self.sweep.parameters).get("launch.container", "")
        options = self._options(deploy_image(remote, folder, how.image, str(engine)) if how.image else "")
        words = [
            f"--{flag.replace('_', '-')}={options[flag]}"
            for flag in ("workload", "repeats", "time_limit")
            if options[flag] is not None
        ]
        words += [*self._arguments, "--output=sweep", "--table=", "--json"]
        values = []
        for flag, section in {"-P": "parameters", "-V": "variables"}.items():
            values += [f"{flag}{key}={json.dumps(value)}" for key, value in options[section].items()]
        values += [f"-E{json.dumps(extension)}" for extension in options["extensions"]]
        remote.send(folder, {_VALUES_FILE: json.dumps(values).encode()})
        with remote.call(folder, f"../{python}", "-c", _WITH_VALUES, "sweep", *words, fine=(0, 1)) as printed:
            answer = json.loads(printed.read() or "{}")
        if "runs" not in answer:
            raise DlioError(answer.get("error") or f"its sweep ended with no answer. See {remote.journal}.")
        answer["runs"] = self._fetch(f"{folder}/sweep/runs", answer["runs"])
        self.answer = answer | {"error": None, "folder": f"{folder}/sweep"}

    def _fetch(self, folder: str, runs: list[Document]) -> list[Document]:
        """Copy the runs that are not here yet, and return all under their names here."""
        wanted = {}
        here = []
        for run in runs:
            if not re.fullmatch(r"\w+", theirs := run["id"]):
                raise ValueError(f"a run named {theirs!r}")
            parameters = run["parameters"] | {_HOST_KEY: self.host.name}
            here.append(run := run | {"id": f"{theirs}-{self.slug}", "parameters": parameters, "log": None})
            stored = {key: value for key, value in run.items() if key not in ("existing", "samples_per_second")}
            has_a_folder = run["command"] or run["status"] != "ok"  # else only exp.log_file tells of it
            place = self._folder / "runs" / run["id"]
            if has_a_folder and _outline(read_json(place / "run.json")) != _outline(stored):
                wanted[theirs] = place, stored
        begun = set()
        for name, content in self.remote.files(folder, list(wanted)) if wanted else ():
            if name.parts[1:] and name.parts[0] in wanted and name.parts[1:] != ("run.json",):
                place = wanted[name.parts[0]][0]
                if place not in begun:
                    begun.add(place)
                    fresh(place)
                (path := place.joinpath(*name.parts[1:])).parent.mkdir(parents=True, exist_ok=True)
                with path.open("wb") as file:
                    shutil.copyfileobj(content, file)
        for place, stored in wanted.values():
            write_json(place / "run.json", stored)
        return here

    def execute(self, package: Mapping[str, bytes], name: str) -> None:
        try:
            self._sweep(package, name)
        except (DlioError, OSError, ValueError, tarfile.TarError) as error:
            if not self.remote.ended:
                self.answer = {"status": "failed", "error": f"{gist(error)}."}


def _config_of(host: Host, config: str | None, warnings: list[str]) -> str | None:
    """DLI's hosts name their files by a path on an FTP server, so a `config` that ends in / is where those begin."""
    if config and config.endswith("/"):
        if not host.config:
            raise UsageError(f"{shown(config)} is a folder, and {host.name} names no configuration in it.")
        return config + host.config.lstrip("/")
    if config and host.config:
        warnings.append(f"All hosts run {shown(config)}, and not the configurations that they name.")
    return config or host.config


class MultiHostSweep:
    """As `Study`, for the hosts of `how`. `changes` are the command line's sections."""

    def __init__(self, config: str | None, changes: Mapping[str, Any], how: Deployment) -> None:
        self.warnings = list[str]()
        self.experiments = list[Experiment]()
        self._began = time.monotonic()
        hosts = read_hosts(how.hosts, self.warnings)
        self._shares = [_HostSweep(host, _config_of(host, config, self.warnings), changes, how) for host in hosts]
        self.warnings = list(dict.fromkeys(self.warnings + [text for one in self._shares for text in one.warnings]))
        self._sweep = self._shares[0].sweep
        self._table: str | None = None
        if any((one.sweep.output, one.sweep.table) != (self._sweep.output, self._sweep.table) for one in self._shares):
            raise UsageError("the hosts' configurations differ in `output` or `table`. Give --output and --table.")
        self._folder = Path(self._sweep.output)

    def dry_run(self) -> Document:
        """Each host's plan, as it comes out with this machine's files and environment."""
        variables = {_HOST_KEY: None}
        warnings = dict.fromkeys(self.warnings)
        for share in self._shares:
            planned = plan(share.as_deployed())
            for one in planned.experiments:
                one.title = f"{share.host.name}: {one.title}"
                one.parameters[_HOST_KEY] = share.host.name
            self.experiments += planned.experiments
            variables = variables | dict.fromkeys(planned.variables)
            warnings = warnings | dict.fromkeys(planned.warnings)
        experiments = [one.parameters for one in self.experiments]
        return {"schema": 1, "experiments": experiments, "variables": list(variables), "warnings": list(warnings)}

    def document(self) -> Document:
        counts = Counter(dict.fromkeys(("planned", *COUNTS), 0))
        runs = []
        hosts = []
        for one in self._shares:
            counts.update(one.answer.get("counts", {}))
            runs += one.answer.get("runs", [])
            fields = ("status", "error", "folder", "counts", "warnings")
            hosts.append({"name": one.host.name} | {field: one.answer.get(field) for field in fields})
        status = min((host["status"] for host in hosts), key=("interrupted", "failed", "ok").index)
        places = {"folder": str(self._folder), "table": self._table, "seconds": time.monotonic() - self._began}
        found = {"counts": dict(counts), "runs": runs, "hosts": hosts, "warnings": self.warnings}
        return {"schema": 1, "status": status, **places, **redact(found)}

    def _gather(self, index: Document) -> None:
        """List the runs of all hosts. One that gave no answer, or was not asked, keeps those of the same request."""
        asked = {one.host.name for one in self._shares}
        requests = {one.request for one in self._shares}
        hosts = {name: old for name, old in index["hosts"].items() if name not in asked and old["request"] in requests}
        for one in self._shares:
            known = index["hosts"].get(one.host.name, {})
            if "runs" in one.answer:
                ids = [run["id"] for run in one.answer["runs"]]
                known = {"request": one.request, "variables": one.answer["variables"], "runs": ids}
            if known.get("request") == one.request:
                hosts[one.host.name] = known
        variables = dict.fromkeys([_HOST_KEY, *(name for known in hosts.values() for name in known["variables"])])
        names = [name for known in hosts.values() for name in known["runs"]]
        write_json(self._folder / "sweep.json", index | {"variables": list(variables), "runs": names, "hosts": hosts})
        if runs := [run for name in names if (run := read_json(self._folder / "runs" / name / "run.json"))]:
            self._table = write_table(self._sweep, runs, self.warnings)

    def _run_all(self) -> None:
        recognise_table(self._sweep)
        # The name of the folder on each host is kept here, so a new folder here begins afresh there.
        blank = {
            "version": VERSION,
            "variables": [],
            "runs": [],
            "hosts": {},
            "on_hosts": f"sweep-{os.urandom(6).hex()}",
        }
        write_json(self._folder / "sweep.json", index := blank | read_json(self._folder / "sweep.json"))
        (self._folder / "hosts").mkdir(exist_ok=True)
        package = package_files()
        try:
            with ThreadPoolExecutor(len(self._shares)) as pool:
                try:
                    list(pool.map(lambda one: one.execute(package, index["on_hosts"]), self._shares))
                finally:
                    for one in self._shares:
                        one.remote.end()
        finally:
            self._gather(index)

    def execute(self) -> None:
        for one in {one.request: one for one in self._shares}.values():
            foresee(one.as_deployed())  # a mistyped key should not wait for dlio to be installed everywhere
        check_destination(self._sweep.table)
        try:
            with locked(self._folder):
                self._run_all()
        except OSError as error:
            raise failed("use", error.filename or self._folder, error) from None
