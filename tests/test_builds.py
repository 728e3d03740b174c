"""The kernels' own tests on other builds of them: the manylinux wheel, and aarch64 under qemu-user."""

import json
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3000)]

ROOT = Path(__file__).parent.parent
TEST_PACKAGES = ("google-crc32c", "hypothesis", "pytest", "pytest-timeout")
KERNEL_TESTS = (
    "tests/native",
    "--ignore=tests/native/test_ring.py",  # qemu-user has no io_uring, and an emulated program cannot start another
    "--deselect=tests/native/test_small_kernels.py::test_stubs_name_what_the_kernels_define",  # it is about the sources
    "tests/formats/test_lines.py::test_the_parser_agrees_with_pythons_on_sound_and_changed_lines",
    "tests/formats/test_lines.py::test_a_long_string_needs_no_more_room_than_its_line",
    "tests/pipeline/test_resizing.py::test_the_kernel_does_what_numpy_does",
    "tests/pipeline/test_resizing.py::test_samples_are_cut_or_repeated",
)
PRINT_LEVELS = "from dlio._native import checksum, csvtext; print(checksum.BEST_LEVEL, csvtext.BEST_LEVEL)"
OLDEST_GLIBC_OF_DEPENDENCIES = 28  # RHEL 8 has 2.28


def call(*words, cwd=None, **variables):
    """Return what a command prints. It finds no dlio but the one in its folder or its environment."""
    inherited = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "MAKEFLAGS")}
    done = subprocess.run(list(map(str, words)), cwd=cwd, env=inherited | variables, capture_output=True, text=True)
    assert not done.returncode, done.stdout[-6000:] + done.stderr[-6000:]
    return done.stdout


def program(*names):
    return next(filter(None, map(shutil.which, names)), None) or pytest.skip(f"{' or '.join(names)} is not installed")


def copy_from_checkout(folder, *names):
    for name in names:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
        else:
            shutil.copy(ROOT / name, folder)


def install_wheels(python, machine, folder, *packages):
    """Install, into `folder`, only wheels that RHEL 8 on such a machine takes."""
    tags = [f"manylinux_2_{minor}" for minor in range(17, OLDEST_GLIBC_OF_DEPENDENCIES + 1)] + ["manylinux2014"]
    platforms = [f"--platform={tag}_{machine}" for tag in tags]
    call(python, "-m", "pip", "install", "--only-binary=:all:", *platforms, "--target", folder, *packages)


@pytest.fixture(scope="module")
def wheel_folder(tmp_path_factory):
    """A folder with the wheel in `dist`, installed with its dependencies in `env`, and the tests but no sources."""
    folder = tmp_path_factory.mktemp("wheel")
    call(program("make"), "wheel", f"PYTHON={sys.executable}", f"VENV={folder}/tools", f"DIST={folder}/dist", cwd=ROOT)
    (wheel,) = folder.glob("dist/*.whl")
    call(sys.executable, "-m", "venv", folder / "env")
    call(folder / "env/bin/pip", "install", "--only-binary=:all:", wheel, *TEST_PACKAGES, PATH=f"{folder}/env/bin")
    copy_from_checkout(folder, "tests", "pyproject.toml")
    return folder


def test_the_wheel_runs_the_demo_with_no_compiler(wheel_folder):
    result = json.loads(call("dlio", "run", "demo", "--json", PATH=f"{wheel_folder}/env/bin"))
    assert result["train"]["samples"] == 8192


def test_the_wheel_and_its_dependencies_suit_an_old_glibc(wheel_folder):
    (wheel,) = wheel_folder.glob("dist/*.whl")
    assert f"manylinux_2_17_{platform.machine()}" in wheel.name
    install_wheels(sys.executable, platform.machine(), "packages", wheel)
    built = {path.name.partition(".")[0] for path in Path("packages/dlio/_native").glob("*.so")}
    assert built == {path.stem for path in ROOT.glob("dlio/_native/*.pyx")} | {"librecorder", "_dlio_memoryviews"}


def test_the_wheels_kernels_pass_their_tests_with_this_cpus_instructions(wheel_folder):
    python = wheel_folder / "env/bin/python"
    assert call(python, "-c", PRINT_LEVELS) == call(sys.executable, "-c", PRINT_LEVELS, cwd=ROOT)
    call(python, "-m", "pytest", *KERNEL_TESTS, cwd=wheel_folder)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86-64 CPUs")
@pytest.mark.parametrize(("cpu", "levels"), [("Nehalem", "0 0"), ("Haswell", "1 1")])
def test_the_wheel_runs_on_a_cpu_without_the_newer_instructions(wheel_folder, cpu, levels, monkeypatch):
    python = (program("qemu-x86_64"), "-cpu", cpu, wheel_folder / "env/bin/python")
    monkeypatch.setenv("OPENBLAS_CORETYPE", cpu)  # it may have been set for the real CPU
    assert call(*python, "-c", PRINT_LEVELS).strip() == levels
    call(*python, "-m", "pytest", *KERNEL_TESTS, "-k", "every_level or one_style or cut_or_repeated", cwd=wheel_folder)


@pytest.mark.skipif(platform.machine() == "aarch64", reason="here `make test` runs them without an emulator")
def test_the_kernels_pass_their_tests_on_aarch64(tmp_path):
    qemu = program("qemu-aarch64")
    compiler = program("aarch64-linux-gnu-gcc")
    conda = program("micromamba", "mamba", "conda")
    version = sysconfig.get_python_version()
    prefix = tmp_path / "python"
    channel = ("--override-channels", "--channel", "conda-forge")
    call(conda, "create", "--yes", "--prefix", prefix, *channel, f"python={version}", CONDA_SUBDIR="linux-aarch64")
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    packages = prefix / f"lib/python{version}/site-packages"
    install_wheels(sys.executable, "aarch64", packages, *dependencies, *TEST_PACKAGES)

    copy_from_checkout(tmp_path, "dlio", "workloads", "tests", "pyproject.toml", "setup.py", "README.md", "LICENSE")
    call(
        *(sys.executable, "setup.py", "build_ext", "--inplace"),
        CC=compiler,
        LDSHARED=f"{compiler} -shared",
        CFLAGS=f"-DNDEBUG -fwrapv -I{prefix}/include/python{version}",
        SETUPTOOLS_EXT_SUFFIX=".so",
    )
    c_library = Path(call(compiler, "-print-file-name=libc.so.6").strip()).resolve()
    python = (qemu, "-cpu", "neoverse-n1", "-L", c_library.parent.parent, prefix / "bin/python")
    assert call(*python, "-c", PRINT_LEVELS).strip() == "2 1"
    call(*python, "-m", "pytest", *KERNEL_TESTS)
