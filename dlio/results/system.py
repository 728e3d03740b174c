"""What the hosts are, and what lies under their folders: the result's `system`, and `dlio sysinfo`."""

import os
import platform
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

import dlio
from dlio.cluster import Cluster
from dlio.meters.gpus import gpus
from dlio.meters.mounts import Mount
from dlio.meters.sysfs import hardware, proc_fields, read_number, read_text
from dlio.resources import core_quota, usable_memory_bytes
from dlio.results.models.system import Cpu, Gpu, HostKind, Interface, Software, Storage

_CREDENTIAL = re.compile(r"pass|pwd|secret|key|token|cred|auth|user|login|name|account|sig|sas|cookie", re.IGNORECASE)
_OF_ONE_CLIENT = ("clientaddr", "lowerdir", "upperdir", "workdir")  # these would make every host look different


def _without_credentials(source: str) -> str:
    """Hide `user:password@` and a URL's query. A plain path and Lustre's `10.0.0.1@tcp:/fs` have neither."""
    if re.match(r"/[^/]|(\d+\.){3}\d+@", source):
        return source
    return re.sub(r"^([\w+:-]*?//)?.*@", r"\1***@", source).partition("?")[0]


def _option(text: str) -> str:
    name, equals, value = text.partition("=")
    return f"{name}=***" if equals and _CREDENTIAL.search(name) else name + equals + _without_credentials(value)


def _add_device(storage: Storage, mount_point: str) -> None:
    number = os.stat(mount_point).st_dev
    name = f"{os.major(number)}:{os.minor(number)}"
    status = os.statvfs(mount_point)
    disk = Path("/sys/dev/block", name).resolve()
    disk = disk.parent if (disk / "partition").exists() else disk
    rotational = read_number(disk, "queue/rotational")
    scheduler = re.search(r"\[(.*)]", read_text(disk, "queue/scheduler") or "")
    tuned = disk / "queue" if disk.exists() else Path("/sys/class/bdi", name)  # the latter for NFS and FUSE
    storage.size_bytes = status.f_blocks * status.f_frsize or None
    storage.read_ahead_bytes = read_number(tuned, "read_ahead_kb", scale=1024)
    storage.disk_model = read_text(disk, "device/model")
    storage.rotational = None if rotational is None else bool(rotational)
    storage.scheduler = scheduler[1] if scheduler else None


class MountInfo(NamedTuple):
    """Where a dataset or checkpoints lie: the type of the store, and the mount if it has one."""

    kind: str | None
    mount: Mount | None


def _storage(folder: MountInfo) -> Storage:
    storage = Storage(file_system=folder.kind)
    if mount := folder.mount:
        storage.mount_point = mount.point
        storage.source = _without_credentials(mount.source)
        storage.options = [_option(text) for text in mount.options.split(",") if not text.startswith(_OF_ONE_CLIENT)]
        with suppress(OSError):
            _add_device(storage, mount.point)
    return storage


def _os_name() -> str | None:
    with suppress(OSError):
        return platform.freedesktop_os_release()["PRETTY_NAME"]
    return None


def _gpus() -> list[Gpu] | None:
    with gpus() as found:
        if found is None:
            return None
        return [
            Gpu(
                name=gpu.name, memory_bytes=gpu.memory_bytes, power_limit_watts=gpu.power_limit_watts, driver=gpu.driver
            )
            for gpu in found
        ]


def _this_host(name: str, data: MountInfo | None, checkpoints: MountInfo | None, affinity: set[int]) -> HostKind:
    maker_and_model = (read_text("/sys/class/dmi/id", part) for part in ("sys_vendor", "product_name"))
    return HostKind(
        hosts=[name],
        product=" ".join(filter(None, maker_and_model)) or None,
        os=_os_name(),
        kernel=os.uname().release,
        cpu=Cpu(
            model=proc_fields("cpuinfo").get("model name"),
            architecture=os.uname().machine,
            cores=psutil.cpu_count(logical=False),
            threads=os.cpu_count(),
            usable_threads=min(len(affinity), core_quota()),
            governor=read_text("/sys/devices/system/cpu/cpu0/cpufreq/scaling_governor"),
        ),
        memory_bytes=usable_memory_bytes(),
        installed_memory_bytes=psutil.virtual_memory().total,
        gpus=_gpus(),
        network=[
            Interface(
                name=interface,
                bits_per_second=read_number("/sys/class/net", interface, "speed", scale=10**6),
                mtu=read_number("/sys/class/net", interface, "mtu"),
            )
            for interface in hardware("/sys/class/net")
            if read_text("/sys/class/net", interface, "operstate") != "down"
        ],
        data=data and _storage(data),
        checkpoints=checkpoints and _storage(checkpoints),
        software=Software(dlio=dlio.__version__, python=sys.version.split()[0], numpy=np.__version__),
    )


def _are_alike(first: HostKind, second: HostKind) -> bool:
    """The firmware and the kernel leave like hosts slightly different amounts of memory."""
    amounts = {name: getattr(first, name) for name in ("memory_bytes", "installed_memory_bytes")}
    near = all(abs(amount - getattr(second, name)) <= amount / 200 for name, amount in amounts.items())
    return near and first == second.extended(HostKind, hosts=first.hosts, **amounts)


def kinds_of(hosts: Iterable[HostKind]) -> list[HostKind]:
    """List hosts that are alike once."""
    kinds: list[HostKind] = []
    for host in hosts:
        if kind := next((kind for kind in kinds if _are_alike(kind, host)), None):
            kind.hosts = kind.hosts + host.hosts
        else:
            kinds.append(host.extended(HostKind))
    return kinds


def describe_system(cluster: Cluster, data: MountInfo | None, checkpoints: MountInfo | None = None) -> list[HostKind]:
    """Return each kind of host, with the storage under two folders. Every rank calls this."""
    masks = cluster.gather(os.sched_getaffinity(0))
    affinity = {core for rank in cluster.neighbours for core in masks[rank]}
    speaks_for_host = cluster.is_host_leader
    own = _this_host(cluster.hosts[cluster.rank], data, checkpoints, affinity) if speaks_for_host else None
    return kinds_of(filter(None, cluster.gather(own)))


def each_host(system: list[HostKind]) -> list[HostKind]:
    return [kind for kind in system for _ in kind.hosts]
