import json
import os
import sys
from pathlib import Path

import pytest

import dlio
from dlio.study.launch.argv import command_line
from dlio.study.launch.binding import launcher_environment, launcher_variables, suggested_launcher
from dlio.study.launch.keys import Launch
from tests.support import BIN

VERSION_4 = "OMPI_MCA_hwloc_base_binding_policy"
VERSION_5 = "PRTE_MCA_hwloc_default_binding_policy"
UNBOUND = {VERSION_4: "none", VERSION_5: "none"}
BOUND_SHELL = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_ID": "0",
    "SLURM_PTY_PORT": "40000",
    "PMI_SIZE": "2",
    "SLURM_CPU_BIND": "quiet,mask_cpu:0x1,0x2",
    "SLURM_CPU_BIND_VERBOSE": "quiet",
    "SLURM_CPU_BIND_TYPE": "mask_cpu:",
    "SLURM_CPU_BIND_LIST": "0x1,0x2",
}


@pytest.fixture(autouse=True)
def _no_settings_of_the_users(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in [name for name in os.environ if name.startswith(("OMPI_", "PRTE_", "SLURM_"))]:
        monkeypatch.delenv(name)


def variables(words="", for_ranks=None, **keys):
    return launcher_variables(Launch(ranks=2, launcher_args=words, **keys), for_ranks or {})


@pytest.mark.parametrize(
    "words",
    ["", "--report-bindings", "-H core1,core2", "--map-by ppr:2:node", "--mca hwloc_base_binding_policy none"],
)
def test_mpiexec_is_told_to_bind_nothing(words):
    assert variables(words) == UNBOUND


@pytest.mark.parametrize(
    "words",
    [
        "--bind-to core",
        "-bind-to=numa",
        "--map-by socket",
        "--map-by node:PE=4",
        "--cpu-set 0,1",
        "--rankfile places",
        "--prtemca hwloc_default_binding_policy core",
    ],
)
def test_the_users_options_decide(words):
    assert variables(words) == {}


def test_the_users_mca_parameters_decide_wherever_they_are_set(monkeypatch):
    assert variables(for_ranks={VERSION_5: "core", "TOKEN": "secret"}) == {VERSION_5: "core"}
    monkeypatch.setenv(VERSION_4, "socket")
    assert variables() == {VERSION_4: "socket"}
    monkeypatch.setenv(VERSION_4, "none")
    assert variables() == UNBOUND
    Path(".prte").mkdir()
    Path(".prte/mca-params.conf").write_text("# hwloc_default_binding_policy = core\n")
    assert variables() == UNBOUND
    Path(".prte/mca-params.conf").write_text("hwloc_default_binding_policy = core\n")
    assert variables() == {}


def test_docker_passes_the_variables_to_the_mpiexec_inside():
    line = command_line(Launch(ranks=2, container="docker", image="box"), ["run"], [], {})
    assert {f"--env={name}" for name in UNBOUND} <= set(line[: line.index("box")])
    assert variables(container="docker", image="box", container_args=f"--env={VERSION_5}=core") == {}


def test_srun_binds_nothing_and_takes_nothing_from_the_step_around_it(monkeypatch):
    assert variables(launcher="srun") == {"SLURM_CPU_BIND": "none"}
    assert variables("--hint=nomultithread", launcher="srun") == {}
    for name, value in BOUND_SHELL.items():
        monkeypatch.setenv(name, value)
    assert variables(launcher="srun") == {"SLURM_CPU_BIND": "none", "SLURM_OVERLAP": "1"}
    assert not {"PMI_SIZE", "SLURM_PTY_PORT"} & launcher_environment(Launch(launcher="srun"), {}).keys()
    monkeypatch.setenv("SLURM_CPU_BIND", "cores")
    assert variables(launcher="srun") == {"SLURM_OVERLAP": "1"}


@pytest.fixture
def open_mpi():
    """The folder of an Open MPI's programs: that of MPIEXEC, or the one that `make test-openmpi` installs."""
    folder = Path(os.environ.get("MPIEXEC", BIN.parent / "openmpi/bin/mpiexec")).parent
    if not (folder / "ompi_info").exists() or len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs Open MPI and two cores")
    return folder


def test_open_mpi_runs_a_sweep_unbound_unless_told_otherwise(open_mpi, monkeypatch):
    monkeypatch.setenv("PATH", f"{open_mpi}:{os.environ['PATH']}")
    monkeypatch.setenv("OMPI_ALLOW_RUN_AS_ROOT", "1")
    monkeypatch.setenv("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")
    # This stands for a Python with no mpiexec beside it. The rank notes its cores, and goes no further.
    Path("python").write_text(
        f"#!{sys.executable}\nimport os; open('cores', 'w').write(str([*os.sched_getaffinity(0)]))"
    )
    Path("python").chmod(0o755)
    parameters = {
        "reader.data_loader": "synthetic",
        "launch.launcher": "mpiexec",
        "launch.python": f"{Path.cwd()}/python",
    }

    def cores(output, **more):
        dlio.sweep({"parameters": parameters | more}, output=output)
        return set(json.loads(Path("cores").read_text()))

    unbound = cores("default")
    assert unbound >= os.sched_getaffinity(0)
    assert len(cores("option", **{"launch.launcher_args": "--bind-to hwthread"})) == 1
    assert len(cores("variable", **{f"runtime.env.{name}": "hwthread" for name in UNBOUND})) == 1


def test_the_planned_command_is_unbound_under_open_mpi(open_mpi, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(open_mpi / "python"))
    assert suggested_launcher(4) == ["mpiexec", "-n", "4", "--bind-to", "none"]
    monkeypatch.setenv(VERSION_5, "core")
    assert suggested_launcher(4) == ["mpiexec", "-n", "4"]
