"""`dlio env`, with a script in place of conda. tests/compute/test_older_frameworks.py uses the real environments."""

import fcntl
import os
import subprocess
from pathlib import Path

import pytest

from dlio.compute import environments
from tests.support import BIN, answer, command, error_of, this_process

ROOT = str(Path(__file__).parents[2])
CONDA = """#!/bin/sh
echo "$@" >> "$CALLS"
while [ "$1" != --prefix ]; do shift; done
/bin/mkdir -p "$2/bin" "$2/lib" "$CONDA_PKGS_DIRS"
for part in core imgproc imgcodecs; do echo "$2" > "$2/lib/libopencv_$part.so.4.2"; done
printf '#!/bin/sh\\necho "python $@ $PYTHONPATH" >> "$CALLS"' > "$2/bin/python"
/bin/chmod +x "$2/bin/python"
echo "the disk is full"
exit ${FAILS:-0}
"""


@pytest.fixture(autouse=True)
def conda(monkeypatch, tmp_path):
    Path("bin").mkdir()
    Path("bin/mamba").write_text(CONDA)
    Path("bin/mamba").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("CALLS", str(tmp_path / "calls"))
    monkeypatch.setenv("PYTHONPATH", "/of/another/python")
    for name in ("MAMBA_EXE", "CONDA_EXE", "CONDA_PKGS_DIRS"):
        monkeypatch.delenv(name, raising=False)


def states():
    return {one["name"]: one["state"] for one in answer("env", "list", via=this_process)["environments"]}


def test_an_environment_is_created_once_listed_and_removed():
    assert states() == {"caffe": "absent", "caffe2": "absent", "mxnet": "absent"}
    done = command("env", "create", "mxnet", "caffe", via=this_process)
    assert "mxnet: installing mxnet==1.9.1" in done.stderr
    calls = Path("calls").read_text()
    assert "--override-channels --channel conda-forge" in calls
    assert "python -c import mxnet \n" in calls
    assert states() == {"caffe": "ready", "caffe2": "absent", "mxnet": "ready"}
    folder = environments.folder_of("caffe")
    assert sorted(os.listdir(folder)) == ["create.log", "dlio-environment.json", "prefix"]
    assert "libraries" in (folder / "prefix/lib/libopencv_core.so.4.2").read_text()
    assert "there already" in command("env", "create", "mxnet", via=this_process).stderr
    assert Path("calls").read_text() == calls
    command("env", "remove", "caffe", via=this_process)
    assert not folder.exists()
    assert "no environment caffe" in command("env", "remove", "caffe", via=this_process).stderr
    assert states()["mxnet"] == "ready"


def test_a_failed_one_is_never_used_and_is_built_again(monkeypatch):
    monkeypatch.setenv("FAILS", "1")
    assert "the disk is full" in error_of("env", "create", "caffe2", status=1, via=this_process)
    run = ("run", "train.compute=model", "model.name=sensor_net", "framework=caffe2", "reader.data_loader=synthetic")
    assert "incomplete. Run `dlio env create caffe2`" in error_of(*run, status=2, via=this_process)
    monkeypatch.delenv("FAILS")
    command("env", "create", "caffe2", via=this_process)
    assert states()["caffe2"] == "ready"


def test_one_from_other_pins_is_listed_with_them_and_built_again(monkeypatch):
    command("env", "create", "caffe2", via=this_process)
    old = environments.RECIPES["caffe2"]
    monkeypatch.setitem(environments.RECIPES, "caffe2", old._replace(conda=("python=3.8",)))

    def packages(action):
        return answer("env", action, "caffe2", via=this_process)["environments"][0]["packages"]

    assert packages("list") == list(old.conda)
    assert packages("create") == ["python=3.8"]
    assert "python=3.8" in Path("calls").read_text()


def test_an_installer_and_its_children_end_with_a_dlio_that_is_killed(tmp_path):
    os.mkfifo("alive")
    Path("bin/mamba").write_text(
        f"#!/bin/sh\nexec > {tmp_path}/alive\n/bin/sleep 100 &\n/bin/sleep 0.2\necho started\nwait\necho survived\n"
    )
    with (
        subprocess.Popen([BIN / "dlio", "env", "create", "mxnet"], env=os.environ | {"PYTHONPATH": ROOT}) as process,
        Path("alive").open() as alive,
    ):
        assert alive.readline() == "started\n"
        process.kill()
        assert alive.read() == ""
    assert states()["mxnet"] == "incomplete"


def test_without_conda_it_says_what_to_install(monkeypatch):
    Path("bin/mamba").rename("elsewhere")
    assert "none of micromamba, mamba and conda" in error_of("env", "create", "caffe", status=2, via=this_process)
    monkeypatch.setenv("CONDA_EXE", "./elsewhere")
    command("env", "create", "caffe", via=this_process)


@pytest.mark.parametrize("action", ["create", "remove"])
def test_a_folder_of_the_users_is_left_alone(action):
    mine = environments.folder_of("mxnet") / "prefix" / "notes"
    mine.parent.mkdir(parents=True)
    mine.write_text("mine")
    assert "dlio did not write" in error_of("env", action, "mxnet", status=2, via=this_process)
    assert mine.read_text() == "mine"


def test_two_cannot_change_one_environment_at_once():
    command("env", "create", "mxnet", via=this_process)
    with environments.folder_of(".mxnet.lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "another dlio" in error_of("env", "remove", "mxnet", status=1, via=this_process)
    assert states()["mxnet"] == "ready"


@pytest.mark.parametrize("words", [["create"], ["remove"], ["remove", "../.."], ["build", "caffe"]])
def test_a_wrong_command_line_is_refused(words):
    assert "See `dlio env --help`" in error_of("env", *words, status=2, via=this_process)
