"""Sets up the streams, the signals and the ranks, and hands a command line to its command."""

import importlib
import os
import signal
import sys
import threading
import time
from types import FrameType, ModuleType
from typing import TYPE_CHECKING

from dlio.errors import DlioError, UsageError, exit_status
from dlio.importing import ONE_BLAS_THREAD, collector_paused
from dlio.redaction import redact_text, remember
from dlio.streams import check_delivered, take_over

if TYPE_CHECKING:
    from dlio.cli.terminal import Terminal
    from dlio.cluster import Cluster

_COMMANDS = {
    "run": "generate a dataset if asked, run the training loop and report",
    "generate": "generate a dataset and keep it",
    "plan": "show the bytes, steps and memory of a run, and touch nothing",
    "serve": "set up, watch and read a study in the browser",
    "report": "make tables, CSV or a page from results, sweeps and other tools' logs",
    "compare": "show what changed between two results or sweeps, and whether the data can tell",
    "init": "write a commented workload or sweep, from questions or flags",
    "inspect": "describe a dataset, and write a workload that imitates it",
    "record": "run any command, and record its file calls and its batches",  # `main` starts it, without MPI
    "replay": "repeat the calls in a job's trace on other storage, and say how far they fall behind",
    "export": "write a job's trace for Perfetto, or as an iolog for fio",
    "imitate": "write a workload that loads storage as a traced job did, and check the likeness",
    "capacity": "find how many accelerators the storage can feed, and why no more",
    "sweep": "run many workloads, from YAML, DLBS's JSON or DLI's XML, and resume where it stopped",
    "mix": "run workloads alone and then at once, and give each one's slowdown",
    "box": "package a sweep with this dlio, for Docker, Podman or Apptainer",
    "calibrate": "time a real step, and write a workload that emulates it",
    "convert": "write a model as ONNX or as OpenVINO IR",
    "validate": "check that runtimes agree on a model, and measure its accuracy",
    "env": "create, list or remove the environments of Caffe, Caffe2 and MXNet",
    "bandwidth": "time copies to a GPU and back",
    "sysinfo": "describe the hosts, and the storage under a folder",
    "workloads": "list the presets",
    "models": "list the built-in networks",
}
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def _overview() -> str:
    commands = "".join(f"  {name:11}{summary}\n" for name, summary in _COMMANDS.items())
    return (
        "Emulates the I/O of deep-learning training, alone or under mpiexec. Try `dlio run demo`.\n\n"
        f"commands (each has its own --help):\n{commands}\n"
        "With no command, dlio takes the flags of DLIO's 2020 release, below, and KEY=VALUE."
    )


def _catch_signals(cluster: "Cluster", handled: threading.Event) -> None:
    def interrupt(_signal: int, _frame: FrameType | None) -> None:
        handled.set()
        cluster.fail(KeyboardInterrupt())
        if cluster.size == 1:  # with several ranks, all leave together at their next collective call
            for number in _SIGNALS:
                signal.signal(number, signal.SIG_DFL)  # a second one ends the process at once
            cluster.check()

    for number in _SIGNALS:
        signal.signal(number, interrupt)


def _command(name: str) -> ModuleType:
    with collector_paused():
        return importlib.import_module("dlio.web.serve" if name == "serve" else f"dlio.cli.{name}")


def _dispatch(words: list[str], terminal: "Terminal", *, as_dlio_benchmark: bool) -> None:
    try:
        if as_dlio_benchmark:
            _command("dlio_benchmark").main(words, terminal)
        elif not words or words[0].startswith("-"):
            _command("flags2020").main(words or ["--help"], terminal, _overview())
        elif words[0] in _COMMANDS:
            _command(words[0]).main(words[1:], terminal)
        else:
            import difflib  # only an error needs it

            nearest = difflib.get_close_matches(words[0], _COMMANDS, 1)
            hint = f"The nearest is {nearest[0]}." if nearest else f"The commands are {', '.join(_COMMANDS)}."
            raise UsageError(f"unknown command {words[0]}. {hint}")
        check_delivered(terminal.out)
    except (OSError, MemoryError) as error:  # such as a standard output that is full
        raise DlioError(f"{str(error) or 'out of memory'}.") from None


def execute(words: list[str], *, owns_process: bool, as_dlio_benchmark: bool) -> int:
    """Run a command line, and return the exit status. Unless it `owns_process`, the caller keeps its own streams."""
    runs = as_dlio_benchmark or "".join(words[:1]).startswith(("run", "-"))
    if (library := os.environ.get("DLIO_DARSHAN")) and runs and owns_process:
        importlib.import_module("dlio.cli.preload").preload(library)
    remember(words)
    # A user's model, a plug-in or a library may print.
    as_json = "--json" in words
    out = take_over(redact_text, reserve_stdout=as_json) if owns_process else sys.stdout
    if owns_process and (runs or words[:1] in (["capacity"], ["sweep"], ["mix"], ["replay"])):
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # hours of measuring should outlive their terminal
    # No BLAS is used, and a pool of spinning threads for each rank would only take cores from the readers.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", ONE_BLAS_THREAD)
    # pydantic would search every installed package for plug-ins, which takes time, and show them a workload's secrets.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")
    early: list[int] = []  # signals are put off until MPI has started, or the other ranks would wait for ever
    for number in _SIGNALS:
        signal.signal(number, lambda number, _frame: early.append(number))
    with collector_paused():
        from dlio.cli.terminal import Terminal
        from dlio.cluster import Cluster, connect, launched_rank
        from dlio.cluster.deadline import enforce_signals
        from dlio.meters.progress import log

    terminal = Terminal(Cluster(), as_json=as_json, out=out)
    terminal.speaks = launched_rank() == 0
    handled = threading.Event()
    if owns_process:  # before MPI starts, which never returns if another rank has died in it
        enforce_signals(lambda: terminal.cluster, handled)
    if as_dlio_benchmark and terminal.speaks:
        _command("dlio_benchmark").before_mpi(words)
    try:
        terminal = Terminal(connect(), as_json=as_json, out=out)
        _catch_signals(terminal.cluster, handled)
        with terminal.cluster.together():
            if early:
                handled.set()
                raise KeyboardInterrupt
            others = [rank for rank, theirs in enumerate(terminal.cluster.gather(words)) if theirs != words]
            if others and terminal.speaks:
                log.warning("Rank %d has another command line. Only rank 0's workload counts.", others[0])
            _dispatch(words, terminal, as_dlio_benchmark=as_dlio_benchmark)
    except (DlioError, KeyboardInterrupt) as error:
        if terminal.speaks:
            terminal.explain(error)
        elif terminal.cluster.size == 1:  # MPI did not start. Let rank 0 print before the launcher ends every process.
            time.sleep(1)
        if terminal.cluster.size == 1 and any(thread.name.startswith("dlio-") for thread in threading.enumerate()):
            os._exit(exit_status(error))  # a thread that is stuck inside HDF5 holds a lock that an orderly exit needs
        return exit_status(error)
    return 0
