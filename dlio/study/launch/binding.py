"""Keeps launchers from binding a rank to one core, which its step and all its readers would then have to share.

This is done with environment variables, since a launcher ignores another launcher's variables but refuses its options.
"""

import os
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from dlio.cluster.slurm import PMI_PREFIXES, alone_in_step
from dlio.study.launch.keys import Launch

# Open MPI 4 reads only the first, and Open MPI 5 only the second. MPICH binds nothing by default.
_UNBOUND = {"OMPI_MCA_hwloc_base_binding_policy": "none", "PRTE_MCA_hwloc_default_binding_policy": "none"}
_MCA_PREFIXES = ("OMPI_MCA_", "PRTE_MCA_")
_MCA_FILES = ("~/.openmpi/mca-params.conf", "~/.prte/mca-params.conf")

# Options and MCA parameters that choose cores. A mapping does so only where it names hardware or a count of cores.
_MPIEXEC_BINDING = re.compile(
    r"(?:^|\s)--?(?:bind-?to|binding|cpu-set|cpu-list|cpus-per-|rankfile|rf\b|npersocket)"
    r"|_binding_policy[\s=]+(?![\s=]|none\b)|_cpu_(?:set|list)\b|_rankfile\b|_rank_file_path\b"
    r"|(?:map-?by|_mapping_policy)[\s=]+\S*(?:hwthread|core|cache|socket|package|numa|pe=|pe-list|rankfile)",
    re.IGNORECASE,
)
_SRUN_BINDING = ("--cpu-bind", "--cpu_bind", "--hint", "--threads-per-core", "--ntasks-per-core", "--extra-node", "-B")
_SRUN_VARIABLES = ("SLURM_CPU_BIND", "SLURM_HINT", "SLURM_THREADS_PER_CORE", "SLURM_NTASKS_PER_CORE")


def _open_mpi_settings(variables: Mapping[str, str]) -> list[str]:
    settings = [f"{name}={value}" for name, value in variables.items() if name.startswith(_MCA_PREFIXES)]
    for path in _MCA_FILES:
        with suppress(OSError):
            settings.append(re.sub("#.*", "", Path(os.path.expanduser(path)).read_text(errors="replace")))
    return settings


def _is_binding_parameter(name: str, value: str) -> bool:
    return name.startswith(_MCA_PREFIXES) and bool(_MPIEXEC_BINDING.search(f"{name}={value}"))


def _mpiexec_binds(words: Sequence[str], variables: Mapping[str, str]) -> bool:
    return bool(_MPIEXEC_BINDING.search(" ".join([*words, *_open_mpi_settings(variables)])))


def _inherited_binding() -> str | None:
    """Return the SLURM_CPU_BIND with which Slurm told this task of its own cores. A further srun would obey it."""
    parts = [os.environ.get(f"SLURM_CPU_BIND_{name}", "") for name in ("VERBOSE", "TYPE", "LIST")]
    stated = os.environ.get("SLURM_CPU_BIND")
    return stated if stated == "{},{}{}".format(*parts) else None


def _for_srun(words: Sequence[str], variables: Mapping[str, str]) -> dict[str, str]:
    added = {}
    chosen = [name for name in _SRUN_VARIABLES if variables.get(name) not in (None, _inherited_binding())]
    if not chosen and not any(word.startswith(_SRUN_BINDING) for word in words):
        added["SLURM_CPU_BIND"] = "none"
    # The step that this process is in holds the job's cores, and a second one would wait for them for ever.
    if "SLURM_STEP_ID" in variables and not any(word.startswith("--exclusive") for word in words):
        added["SLURM_OVERLAP"] = "1"
    return added


def launcher_variables(launch: Launch, for_ranks: Mapping[str, str]) -> dict[str, str]:
    """Return the variables to set for the launcher. Of `for_ranks`, a run's own, it gets those that it reads."""
    if launch.chosen_launcher == "local":
        return {}
    added = {name: value for name, value in for_ranks.items() if name.startswith((*_MCA_PREFIXES, *_SRUN_VARIABLES))}
    variables = os.environ | added
    if launch.chosen_launcher == "srun":
        return added | _for_srun(launch.launcher_args, variables)
    if "SLURM_JOB_ID" in variables:  # there mpiexec starts its own daemons with srun
        added |= _for_srun((), variables)
    if _mpiexec_binds([*launch.launcher_args, *launch.container_args], variables):
        # They are named again for Docker, which passes on only the variables that it is told to.
        return added | {name: value for name, value in variables.items() if _is_binding_parameter(name, value)}
    return added | _UNBOUND


def launcher_environment(launch: Launch, for_ranks: Mapping[str, str]) -> dict[str, str]:
    """Return the whole environment for a run's command."""
    environment = os.environ | launcher_variables(launch, for_ranks)
    if launch.chosen_launcher != "srun" or "SLURM_STEP_ID" not in environment:
        return environment
    # srun would pass on the terminal and the rank of the step that this process is in.
    stale = ("SLURM_PTY_", *(f"{prefix}{name}" for prefix in PMI_PREFIXES for name in ("RANK", "SIZE", "FD")))
    return {name: value for name, value in environment.items() if not name.startswith(stale)}


def widening_prefix() -> list[str]:
    """Return words that give a command the cores of a whole step, where Slurm bound its shell to those of one task."""
    if not _inherited_binding() or os.environ["SLURM_CPU_BIND_TYPE"] != "mask_cpu:" or not alone_in_step():
        return []
    masks = [int(mask, 16) for mask in os.environ["SLURM_CPU_BIND_LIST"].split(",")]
    own = sum(1 << core for core in os.sched_getaffinity(0))
    whole = 0
    for mask in masks:
        whole |= mask
    return ["taskset", hex(whole)] if own == masks[0] != whole else []


def suggested_launcher(ranks: int) -> list[str]:
    """Return the words to type before `dlio` to start so many ranks, unbound, from this shell."""
    if ranks == 1:
        return []
    words = ["mpiexec", "-n", str(ranks)]
    found = shutil.which("mpiexec", path=os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()]))
    if found and Path(found).with_name("ompi_info").exists() and not _mpiexec_binds((), os.environ):
        words += ["--bind-to", "none"]
    if "SLURM_STEP_ID" not in os.environ:
        return words
    return [*(f"{name}={value}" for name, value in _for_srun((), os.environ).items()), *widening_prefix(), *words]
