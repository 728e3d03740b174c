import ctypes
import gc
import os
import shutil
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from dlio.meters.mounts import IN_MEMORY, file_system_type
from dlio.resources import cache_folder
from tests.s3 import bucket, proxy, s3_server  # noqa: F401

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")
# The tests start a thousand processes. Without cached bytecode, each takes twice as long to import what it needs.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# The tests run more ranks than there are cores, where a rank that spins keeps the one that it waits for from running.
os.environ.setdefault("MPIR_CVAR_ENABLE_HEAVY_YIELD", "1")
os.environ.setdefault("OMPI_MCA_mpi_yield_when_idle", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its other threads spin as NumPy is imported.
pytest.register_assert_rewrite("tests.support")

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


_LARGE_IMPORT_MODULES = 300
_USERS_CACHE = cache_folder()


@pytest.fixture(scope="session")
def _module_counts():
    """How many modules were loaded at each `gc.freeze` so far."""
    return [0]


@pytest.fixture(autouse=True)
def _freeze_large_imports(_module_counts):
    """Hide what TensorFlow and PyTorch import from the garbage collector, or every full collection walks through it."""
    if len(sys.modules) > _module_counts[-1] + _LARGE_IMPORT_MODULES:
        gc.collect()
        gc.freeze()
        _module_counts.append(len(sys.modules))


def _open_files_below(folder):
    links = (os.path.realpath(entry) for entry in Path("/proc/self/fd").iterdir())
    return [link for link in links if link.startswith(str(folder))]


@pytest.fixture(autouse=True)
def _own_folder_and_no_leaks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", f"{tmp_path}-cache")
    yield
    if _open_files_below(tmp_path):
        gc.collect()  # other libraries leave theirs to the collector; ours are bare descriptors, which it never closes
    assert not _open_files_below(tmp_path)
    assert not [thread.name for thread in threading.enumerate() if thread.name.startswith("dlio")]


@pytest.fixture
def environments(_own_folder_and_no_leaks):
    """The user's own environments, which `make test-slow` creates. Return a function that skips without one."""
    cache_folder().mkdir(parents=True, exist_ok=True)
    (cache_folder() / "environments").symlink_to(_USERS_CACHE / "environments")

    def python_of(name):
        python = cache_folder() / "environments" / name / "prefix" / "bin" / "python"
        if not python.exists():
            pytest.skip(f"`dlio env create {name}` has not run")
        return str(python)

    return python_of


@pytest.fixture
def direct_reads():
    try:
        os.close(os.open("probe", os.O_CREAT | os.O_DIRECT))
    except OSError:
        pytest.skip("this folder's file system has no O_DIRECT")
    if file_system_type(".") in IN_MEMORY:
        pytest.skip("this folder is in memory")


@pytest.fixture
def io_uring():
    descriptor = ctypes.CDLL(None).syscall(425, 1, ctypes.create_string_buffer(120))  # io_uring_setup
    if descriptor < 0:
        pytest.skip("this kernel or container has no io_uring")
    os.close(descriptor)


@pytest.fixture(params=["pread", "aiofiles", "io_uring"])
def engine(request):
    if request.param == "io_uring":
        request.getfixturevalue("io_uring")
    return request.param


@pytest.fixture
def samples_folder():
    folder = Path(__file__).parents[2] / "shared" / "samples"
    if not folder.is_dir():
        pytest.skip("other projects' sample files are not beside this checkout")
    return folder


@pytest.fixture(scope="module")
def running_ranks(tmp_path_factory):
    """Ranks that a module's tests share, as `via=running_ranks`. A test of how processes start or end needs its own."""
    from tests.mpi.running_ranks import RunningRanks  # It imports tests.support, whose asserts pytest must rewrite.

    with closing(RunningRanks(tmp_path_factory.mktemp("ranks"))) as ranks:
        yield ranks


@pytest.fixture(scope="session")
def gpus():
    """As the driver counts them, so that a framework that misses its GPU fails, and does not skip."""
    listed = (
        subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True) if shutil.which("nvidia-smi") else None
    )
    return listed.stdout.count("GPU ") if listed and not listed.returncode else 0


@pytest.fixture(autouse=True)
def _skip_without_a_gpu(request):
    if request.node.get_closest_marker("gpu") and not request.getfixturevalue("gpus"):
        pytest.skip("there is no GPU")
