import json
import os
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from dlio.cluster import Cluster
from dlio.compat.dlbs.sys_info import inventory
from dlio.errors import UsageError
from dlio.phases.locations import used_mounts
from dlio.results.models.system import HostKind
from dlio.results.system import describe_system, kinds_of
from tests.support import answer, command, error_of, generate, run, workload


def described(folder):
    (kind,) = describe_system(Cluster(), *used_mounts(workload(folder)))
    return kind


def output_of(*words):
    return subprocess.run(words, capture_output=True, text=True, check=True).stdout.strip()


@pytest.mark.skipif(not shutil.which("findmnt"), reason="there is no findmnt")
def test_sysinfo_agrees_with_the_systems_own_tools():
    os.symlink("/dev/shm", "link")
    (kind,) = answer("sysinfo", "link", ranks=2)["system"]
    mount = json.loads(output_of("findmnt", "-Jbo", "FSTYPE,OPTIONS,SIZE", "/dev/shm"))["filesystems"][-1]
    assert kind["hosts"] == [output_of("uname", "-n")]
    assert kind["kernel"] == output_of("uname", "-r")
    assert kind["cpu"]["threads"] == int(output_of("getconf", "_NPROCESSORS_ONLN"))
    assert 0 < kind["cpu"]["usable_threads"] <= len(os.sched_getaffinity(0))
    assert kind["installed_memory_bytes"] == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert 0 < kind["memory_bytes"] <= kind["installed_memory_bytes"]
    assert (kind["data"]["mount_point"], kind["data"]["file_system"]) == ("/dev/shm", mount["fstype"])
    assert set(kind["data"]["options"]) == set(mount["options"].split(","))
    assert kind["data"]["size_bytes"] == int(mount["size"])


def test_sysinfo_in_words():
    text = command("sysinfo", "/dev/shm").stdout
    assert "on /dev/shm" in text
    assert "None" not in text
    assert "there is no absent" in error_of("sysinfo", "absent", status=2)


def test_a_result_holds_the_system():
    generate()
    result = run()
    assert result["system"] == [described("data").to_json()]
    assert result["system"][0]["data"]["file_system"] == result["dataset"]["file_system"]
    assert result["monitor"] is None
    assert run(reader={"data_loader": "synthetic"})["system"][0]["data"] is None


@pytest.mark.parametrize(
    ("source", "options", "shown_source", "shown_options"),
    [
        (
            "//nas/share",
            "rw,username=ann,password=hush,vers=3.1",
            "//nas/share",
            "rw username=*** password=*** vers=3.1",
        ),
        ("//ann:hush@nas/share", "ro,user_xattr", "//***@nas/share", "ro user_xattr"),
        ("ann@host:/data", "ro", "***@host:/data", "ro"),
        (
            "JuiceFS:redis://:h?u@s//h@db/1",
            "ro,url=https://a:b@c/d",
            "JuiceFS:redis://***@db/1",
            "ro url=https://***@c/d",
        ),
        ("https://blob/box?sig=hush", "ro", "https://blob/box", "ro"),
        ("mon:/", "name=ann,secret=hush==,acl", "mon:/", "name=*** secret=*** acl"),
        ("10.0.0.1@o2ib:10.0.0.2@o2ib:/fs", "flock", "10.0.0.1@o2ib:10.0.0.2@o2ib:/fs", "flock"),
        ("nas:/x", "rsize=65536,namlen=255,sec=sys,clientaddr=10.0.0.9", "nas:/x", "rsize=65536 namlen=255 sec=sys"),
        ("/dev/sda2", "subvol=/@home", "/dev/sda2", "subvol=/@home"),
    ],
)
def test_a_mount_shows_no_credentials(monkeypatch, source, options, shown_source, shown_options):
    mount = SimpleNamespace(device=source, mountpoint="/", fstype="some", opts=options)
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: [mount])
    data = described(".").data
    assert (data.source, data.options) == (shown_source, shown_options.split())


def test_hosts_that_are_alike_are_listed_once():
    hosts = {"a": (2**38, "6.1"), "b": (2**37, "6.1"), "c": (2**38 - 2**20, "6.1"), "d": (2**38, "6.2")}
    here = described(".")
    kinds = kinds_of(
        here.extended(HostKind, hosts=[name], memory_bytes=memory, kernel=kernel)
        for name, (memory, kernel) in hosts.items()
    )
    assert [kind.hosts for kind in kinds] == [["a", "c"], ["b"], ["d"]]


def test_the_sources_of_dlbs(monkeypatch):
    Path("nvidia-smi").write_text(
        "#!/bin/sh\nprintf '\\n===LOG===\\nAttached GPUs  : 1\\nGPU 0:3B:00.0\\n    Clocks\\n"
        "        SM  : 345 MHz\\n    Fan Speed  : N/A\\n'"
    )
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", os.getcwd())
    found, (warning,) = inventory("inxi,cpuinfo,meminfo,nvidiasmi")
    gpu = {"Clocks": {"SM": "345 MHz"}, "Fan Speed": "N/A"}
    assert found["hw.nvidiasmi"] == {"Attached GPUs": "1", "GPU 0:3B:00.0": gpu}
    assert sum("processor" in block for block in found["hw.cpuinfo"]) == os.cpu_count()
    assert found["hw.meminfo"]["MemTotal"] == f"{psutil.virtual_memory().total // 1024} kB"
    assert found["hw.inxi"] is None
    assert "inxi" in warning
    with pytest.raises(UsageError, match="'lshw' is no source"):
        inventory("cpuinfo,lshw")
