"""Turns a draft, or the workloads of a mix, into a job, and into the line that does the same at the terminal."""

import os
import shlex
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from dlio.api import load_workload
from dlio.atomic import create
from dlio.cli.mix import keys_of_each
from dlio.compat.dli.hosts_xml import read_computers
from dlio.encoding import decode_text
from dlio.errors import UsageError
from dlio.study.launch.argv import command_line
from dlio.study.launch.binding import launcher_environment, suggested_launcher
from dlio.study.launch.keys import Launch, launch_from
from dlio.study.mix.planning import MOST_TENANTS, tenant_names
from dlio.web import documents
from dlio.web.drafts import Draft
from dlio.web.folder import inside, name_in, sweep_folder
from dlio.web.jobs import Job, JobKind, Jobs
from dlio.web.masking import has_secret
from dlio.web.subcommands import PYTHON_OPTIONS, as_operand
from dlio.web.yaml_editing import read_tree
from dlio.workload.keys.run import OutputKeys
from dlio.workload.lookup import preset_names

# What the page may choose about how a draft is run.
OPTIONS = ("action", "launch.ranks", "launch.launcher", "launch.launcher_args", "hosts", "host-python", "extras")
_ACTIONS: dict[str, tuple[JobKind, list[str]]] = {
    "run": ("run", []),
    "capacity": ("capacity", []),
    "tune": ("capacity", ["--tune"]),
}


def launch_of(options: Mapping[str, str]) -> Launch:
    return launch_from(
        {key: text.strip() for key, text in options.items() if key.startswith("launch.") and text.strip()}
    )


def _action(draft: Draft) -> tuple[JobKind, list[str]]:
    return _ACTIONS.get(draft.options.get("action", ""), _ACTIONS["run"])


def _sweep_folder(draft: Draft) -> tuple[str, list[str]]:
    """Return a sweep's folder and the option for it. Each file has a folder of its own, in which it resumes."""
    if stated := None if draft.is_xml else read_tree(draft.text, draft.name, "sweep").get("output"):
        return os.path.expanduser(str(stated)), []
    folder = sweep_folder(draft.name)
    return folder, [f"--output={folder}"]


def _claimed_sweep_folder(root: Path, draft: Draft) -> tuple[str, list[str]]:
    """Make the usual folder at once, so that no new sweep takes its name while this one waits."""
    folder, options = _sweep_folder(draft)
    if options:
        (root / folder).mkdir(parents=True, exist_ok=True)
    return folder, options


def _host_options(draft: Draft, hosts: str | None) -> list[str]:
    """Return the options that take a sweep to the computers of the file `hosts`."""
    if not hosts:
        return []
    python = draft.options.get("host-python", "").strip()
    extras = draft.options.get("extras", "").replace(",", " ").split()
    words = [f"--hosts={os.path.join('.', hosts)}", *(f"--extra={name}" for name in extras)]
    return [*words, f"--host-python={python}"] if python else words


def _shown_launcher(launch: Launch) -> list[str]:
    if launch.launcher == "srun":
        return ["srun", f"--ntasks={launch.ranks}", *launch.launcher_args]
    if launch.chosen_launcher == "local":
        return []
    return [*(suggested_launcher(launch.ranks) or ["mpiexec", "-n", "1"]), *launch.launcher_args]


def shown_command(draft: Draft) -> str | None:
    """Return the line that runs the saved file in the served folder."""
    name = as_operand(draft.name)
    if draft.kind == "workload":
        command, options = _action(draft)
        return shlex.join([*_shown_launcher(launch_of(draft.options)), "dlio", command, name, *options])
    if draft.kind in ("sweep", "tests"):
        words = [name, *_sweep_folder(draft)[1], *_host_options(draft, draft.options.get("hosts"))]
    elif draft.kind == "remote":
        words = [*_sweep_folder(draft)[1], *_host_options(draft, draft.name)]
    elif draft.kind == "deploy":
        words = ["SWEEP", *_host_options(draft, draft.name)]
    else:
        return None
    return shlex.join(["dlio", "sweep", *words])


def _line(launch: Launch, arguments: Sequence[str]) -> list[str]:
    line = command_line(launch, arguments, [], {}, PYTHON_OPTIONS)
    if not shutil.which(line[0]):
        remedy = "Run `pip install 'dlio[mpich]'`" if line[0] == "mpiexec" else "Choose another launcher"
        raise UsageError(f"{line[0]} is not installed. {remedy}, or use one rank.")
    return line


def _keep(root: Path, path: Path, data: bytes) -> str:
    """Write the copy that a job reads, so that later edits do not change a run that waits."""
    path.parent.mkdir(exist_ok=True)
    create(path, data, private=has_secret(decode_text(data)))
    return name_in(root, path)


def _output_keys(folder: Path, keys: OutputKeys) -> tuple[str, str]:
    """Return a job's `output.folder`, which is a subfolder of the workload's, and its `output.live`."""
    return os.path.join(keys.folder, folder.name), keys.live or str(folder / "live.csv")


def _start_workload(root: Path, jobs: Jobs, draft: Draft) -> Job:
    launch = launch_of(draft.options)
    kind, options = _action(draft)
    data = documents.portable_bytes(root, draft.name, draft.text)
    with documents.temporary_file(draft.name, data) as file:
        workload = load_workload(file)
    with jobs.adding(Path(draft.name).stem) as folder:
        output, live = _output_keys(folder, workload.output)
        copy = _keep(root, folder / "workload.yaml", data)
        line = _line(launch, [kind, copy, *options, f"output.folder={output}", f"output.live={live}"])
        job = Job(kind=kind, title=draft.name, output=output, live=os.path.join(output, live))
        return jobs.start(folder, job, line, launcher_environment(launch, {}))


def _start_sweep(root: Path, jobs: Jobs, draft: Draft) -> Job:
    if not draft.is_xml:
        documents.check_sweep(root, draft.name, draft.text)
    if hosts := draft.options.get("hosts"):
        inside(root, hosts)
    output, options = _claimed_sweep_folder(root, draft)
    with jobs.adding(Path(draft.name).stem) as folder:
        copy = _keep(root, folder / f"config{Path(draft.name).suffix}", draft.text.encode(errors="replace"))
        line = _line(Launch(), ["sweep", copy, *options, *(_host_options(draft, hosts) or ["--live"])])
        return jobs.start(folder, Job(kind="sweep", title=draft.name, output=output), line, dict(os.environ))


def _start_remote(root: Path, jobs: Jobs, draft: Draft) -> Job:
    """Have each computer run the tests that the file names for it."""
    for host in read_computers(draft.text, draft.name, []):
        if not host.config:
            raise UsageError(f"{host.name} has no Benchmark/Config. Name a file of tests there.")
        if "://" not in host.config:
            inside(root, os.path.expanduser(host.config))
    output, options = _claimed_sweep_folder(root, draft)
    with jobs.adding(Path(draft.name).stem) as folder:
        copy = _keep(root, folder / "computers.xml", draft.text.encode(errors="replace"))
        line = _line(Launch(), ["sweep", *options, *_host_options(draft, copy)])
        return jobs.start(folder, Job(kind="sweep", title=draft.name, output=output), line, dict(os.environ))


def start_draft(root: Path, jobs: Jobs, draft: Draft) -> Job:
    """Queue a draft as it is now, saved or not."""
    starters = {"workload": _start_workload, "sweep": _start_sweep, "tests": _start_sweep, "remote": _start_remote}
    if draft.kind not in starters:
        raise UsageError(f"{draft.name} is a list that other files use, and cannot run by itself.")
    return starters[draft.kind](root, jobs, draft)


def start_mix(root: Path, jobs: Jobs, sources: Sequence[str], ranks: Sequence[str], duration: str, keys: str) -> Job:
    """`sources` are presets or files, and `keys` is the rest of the command line: words such as `2:KEY=VALUE`."""
    if not 2 <= len(sources) <= MOST_TENANTS or len(ranks) != len(sources):
        raise UsageError(f"a mix takes 2 to {MOST_TENANTS} workloads, each with its ranks.")
    counts = [launch_of({"launch.ranks": text}).ranks for text in ranks]
    load_workload(None, {"train.duration": duration})
    try:
        assignments = shlex.split(keys)
    except ValueError:
        raise UsageError("the keys should close their quotes.") from None
    if not keys.isprintable() or any(
        "=" not in word or word.startswith("-") or os.path.lexists(root / word) for word in assignments
    ):
        raise UsageError("write each key as KEY=VALUE, or as NUMBER:KEY=VALUE for one workload.")
    with jobs.adding("mix") as folder:
        copies = list(sources)
        for place, name in enumerate(sources):
            if name not in preset_names():
                text = decode_text(documents.read_document(inside(root, name)))
                data = documents.portable_bytes(root, name, text)
                copies[place] = _keep(root, folder / f"tenant-{place + 1}" / Path(name).name, data)
        # A mix keeps its results where its first workload says. That one's own keys override those for all.
        first = keys_of_each(tenant_names(sources), assignments, None)[0]
        overrides = {key: value for key, value in first.items() if not key.startswith("launch.")}
        source = sources[0] if sources[0] in preset_names() else root / copies[0]
        output, live = _output_keys(folder, load_workload(source, overrides).output)
        options = [f"--duration={duration}", f"--ranks={','.join(map(str, counts))}"]
        places = [f"output.folder={output}", f"1:output.folder={output}", f"output.live={live}"]
        line = _line(Launch(), ["mix", *copies, *options, *assignments, *places])
        job = Job(kind="mix", title=" + ".join(sources), output=output, live=os.path.join(output, live))
        return jobs.start(folder, job, line, dict(os.environ))
