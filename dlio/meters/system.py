"""What the hosts are, and what lies under their folders: the result's `system`, and `dlio sysinfo`."""

import os
import platform
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

import dlio
from dlio.cluster import Cluster
from dlio.meters.gpus import gpus
from dlio.meters.mounts import Mount
from dlio.resources import core_quota, usable_memory_bytes

Document = dict[str, Any]

_CREDENTIAL = re.compile(r"pass|pwd|secret|key|token|cred|auth|user|login|name|account|sig|sas|cookie", re.IGNORECASE)
_OF_ONE_CLIENT = ("clientaddr", "lowerdir", "upperdir", "workdir")  # these would make every host look different
_OF_A_MOUNT = ("file_system", "mount_point", "source", "options")
_OF_A_DEVICE = ("size_bytes", "read_ahead_bytes", "disk_model", "rotational", "scheduler")


def _text(*parts: str | Path) -> str | None:
    with suppress(OSError):
        return Path(*parts).read_text(errors="replace").strip() or None
    return None


def _number(*parts: str | Path, scale: int = 1) -> int | None:
    text = _text(*parts) or ""
    return int(text) * scale if text.isdecimal() else None


def fields_of(lines: Iterable[str]) -> dict[str, str]:
    """Return the first block of `name: value` lines."""
    fields = {}
    for line in lines:
        name, colon, value = line.partition(":")
        if not colon:
            break
        fields[name.strip()] = value.strip()
    return fields


def proc_fields(name: str) -> dict[str, str]:
    """Return the first block of a file in /proc. Reading every core's would take long on a large host."""
    with suppress(OSError), open(f"/proc/{name}", errors="replace") as lines:
        return fields_of(lines)
    return {}


def hardware(folder: str) -> list[str]:
    """Return the disks or interfaces in a folder of /sys that are devices, and not layers such as RAID or a bond."""
    found = (link.parent for link in Path(folder).glob("*/device"))
    return sorted(device.name for device in found if not _number(device, "hidden"))


def _without_credentials(source: str) -> str:
    """Hide `user:password@` and a URL's query. A plain path and Lustre's `10.0.0.1@tcp:/fs` have neither."""
    if re.match(r"/[^/]|(\d+\.){3}\d+@", source):
        return source
    return re.sub(r"^([\w+:-]*?//)?.*@", r"\1***@", source).partition("?")[0]


def _option(text: str) -> str:
    name, equals, value = text.partition("=")
    return f"{name}=***" if equals and _CREDENTIAL.search(name) else name + equals + _without_credentials(value)


def _device(mount_point: str) -> Document:
    number = os.stat(mount_point).st_dev
    name = f"{os.major(number)}:{os.minor(number)}"
    status = os.statvfs(mount_point)
    disk = Path("/sys/dev/block", name).resolve()
    disk = disk.parent if (disk / "partition").exists() else disk
    rotational = _number(disk, "queue/rotational")
    scheduler = re.search(r"\[(.*)]", _text(disk, "queue/scheduler") or "")
    tuned = disk / "queue" if disk.exists() else Path("/sys/class/bdi", name)  # the latter for NFS and FUSE
    return {
        "size_bytes": status.f_blocks * status.f_frsize or None,
        "read_ahead_bytes": _number(tuned, "read_ahead_kb", scale=1024),
        "disk_model": _text(disk, "device/model"),
        "rotational": None if rotational is None else bool(rotational),
        "scheduler": scheduler and scheduler[1],
    }


class Folder(NamedTuple):
    """Where a dataset or checkpoints lie: the type of the store, and the mount if it has one."""

    kind: str | None
    mount: Mount | None


def _storage(folder: Folder) -> Document:
    found: Document = dict.fromkeys(_OF_A_MOUNT + _OF_A_DEVICE)
    found["file_system"] = folder.kind
    if mount := folder.mount:
        options = [_option(text) for text in mount.options.split(",") if not text.startswith(_OF_ONE_CLIENT)]
        facts = mount.kind, mount.point, _without_credentials(mount.source), options
        found.update(zip(_OF_A_MOUNT, facts, strict=True))
        with suppress(OSError):
            found |= _device(mount.point)
    return found


def _os_name() -> str | None:
    with suppress(OSError):
        return platform.freedesktop_os_release()["PRETTY_NAME"]
    return None


def _this_host(data: Folder | None, checkpoints: Folder | None, affinity: set[int]) -> Document:
    maker_and_model = (_text("/sys/class/dmi/id", name) for name in ("sys_vendor", "product_name"))
    with gpus() as found:
        described = None if found is None else [gpu.describe() for gpu in found]
    return {
        "product": " ".join(filter(None, maker_and_model)) or None,
        "os": _os_name(),
        "kernel": os.uname().release,
        "cpu": {
            "model": proc_fields("cpuinfo").get("model name"),
            "architecture": os.uname().machine,
            "cores": psutil.cpu_count(logical=False),
            "threads": os.cpu_count(),
            "usable_threads": min(len(affinity), core_quota()),
            "governor": _text("/sys/devices/system/cpu/cpu0/cpufreq/scaling_governor"),
        },
        "memory_bytes": usable_memory_bytes(),
        "installed_memory_bytes": psutil.virtual_memory().total,
        "gpus": described,
        "network": [
            {
                "name": name,
                "bits_per_second": _number("/sys/class/net", name, "speed", scale=10**6),
                "mtu": _number("/sys/class/net", name, "mtu"),
            }
            for name in hardware("/sys/class/net")
            if _text("/sys/class/net", name, "operstate") != "down"
        ],
        "data": data and _storage(data),
        "checkpoints": checkpoints and _storage(checkpoints),
        "software": {"dlio": dlio.__version__, "python": sys.version.split()[0], "numpy": np.__version__},
    }


def kinds_of(hosts: Iterable[tuple[str, Document]]) -> list[Document]:
    """List hosts that are alike once. Their firmware and kernel leave them slightly different amounts of memory."""
    kinds: list[Document] = []
    for name, host in hosts:
        for kind in kinds:
            amounts = {key: kind[key] for key in kind if key.endswith("memory_bytes")}
            near = all(abs(amount - host[key]) <= amount / 200 for key, amount in amounts.items())
            if near and kind == host | {"hosts": kind["hosts"]} | amounts:
                kind["hosts"].append(name)
                break
        else:
            kinds.append({"hosts": [name], **host})
    return kinds


def describe_system(cluster: Cluster, data: Folder | None, checkpoints: Folder | None = None) -> list[Document]:
    """Return each kind of host, with the storage under two folders. Every rank calls this."""
    masks = cluster.gather(os.sched_getaffinity(0))
    affinity = {core for rank in cluster.neighbours for core in masks[rank]}
    own = _this_host(data, checkpoints, affinity) if cluster.rank == cluster.neighbours[0] else None
    return kinds_of((name, host) for name, host in zip(cluster.hosts, cluster.gather(own), strict=True) if host)


def each_host(system: list[Document]) -> list[Document]:
    return [kind for kind in system for _ in kind["hosts"]]
