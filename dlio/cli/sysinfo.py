"""`dlio sysinfo`."""

from collections.abc import Iterator, Sequence

from dlio.cli.arguments import Parser, load
from dlio.cli.terminal import Terminal
from dlio.cli.text import columns
from dlio.compat.dlbs.sys_info import SOURCES, inventory
from dlio.documents import Json, Model, means
from dlio.errors import UsageError
from dlio.phases.locations import data_backend, mount_info
from dlio.report.formatting import printable
from dlio.results.models.system import Cpu, Gpu, HostKind, Interface, Storage
from dlio.results.system import describe_system
from dlio.units import format_bytes, plural

_MOST_NAMES = 8


class _SystemInfo(Model):
    """What `dlio sysinfo --json` prints."""

    schema: int = means("The version of this format.", default=1)
    system: list[HostKind] = means("Each kind of host.")
    sources: Json = means("What each of `--sources` says, by its `hw.NAME`.")
    warnings: list[str] = means("The sources that failed.")

    def to_json(self) -> Json:
        """Put each source at the top level, where DLBS has it."""
        document = super().to_json()
        sources: Json = document.pop("sources")
        return document | sources


def main(words: Sequence[str], terminal: Terminal) -> None:
    description = "Describe this host, or those of all ranks, and the storage under a folder. Each result has the same."
    parser = Parser("dlio sysinfo", description, terminal, keys=False)
    parser.add_argument("path", nargs="?", default=".", metavar="PATH", help="a data folder (the current one)")
    names = ",".join(SOURCES)
    sources_help = f"with --json, add what these say on rank 0's host, as DLBS's exp.sys_info does: {names}"
    parser.add_argument("--sources", metavar="NAME,...", default="", help=sources_help)
    options = parser.parse_args(words)
    cluster = terminal.cluster
    if options.sources and not options.json:
        parser.error("--sources needs --json")
    backend = data_backend(load(None, {"dataset.data_folder": options.path}, options, terminal))
    path = backend.place
    with cluster.together():
        if not backend.may_exist(path):
            raise UsageError(f"there is no {path}. Name a file or a folder on the storage to describe.")
        sources, warnings = cluster.first(lambda: inventory(options.sources))
        system = describe_system(cluster, mount_info(backend, path))
    terminal.answer(_SystemInfo(system=system, sources=sources, warnings=warnings), _describe)


def _listed(*parts: str | None) -> str:
    return ", ".join(part for part in parts if part) or "unknown"


def _size(size: int | None, words: str = "") -> str | None:
    return None if size is None else format_bytes(size) + words


def _hosts_row(hosts: Sequence[str]) -> tuple[str, str]:
    names = _listed(*hosts[:_MOST_NAMES])
    if len(hosts) > _MOST_NAMES:
        names += f" and {len(hosts) - _MOST_NAMES:,} more"
    return "Hosts" if len(hosts) > 1 else "Host", names


def _cpu(cpu: Cpu) -> str:
    cores = plural(cpu.cores, "core") if cpu.cores else None
    threads = plural(cpu.threads, "thread") if cpu.threads else None
    governor = f"{cpu.governor} governor" if cpu.governor else None
    return _listed(cpu.model, cpu.architecture, cores, threads, governor)


def _gpu(gpu: Gpu) -> str:
    power = f"up to {gpu.power_limit_watts:.0f} W" if gpu.power_limit_watts else None
    return _listed(gpu.name, _size(gpu.memory_bytes), power, f"driver {gpu.driver}")


def _interface(interface: Interface) -> str:
    speed = f"{interface.bits_per_second / 1e9:g} Gbit/s" if interface.bits_per_second else None
    return _listed(interface.name, speed, f"MTU {interface.mtu}")


def _storage_rows(storage: Storage) -> Iterator[tuple[str, str]]:
    mount = f"{storage.source} on {storage.mount_point}" if storage.mount_point else None
    yield "File system", _listed(storage.file_system, mount, _size(storage.size_bytes))
    if storage.options:
        yield "Mount options", _listed(*storage.options)
        medium = {True: "rotational", False: "not rotational", None: None}[storage.rotational]
        scheduler = f"scheduler {storage.scheduler}" if storage.scheduler else None
        yield "Device", _listed(storage.disk_model, medium, scheduler, _size(storage.read_ahead_bytes, " read ahead"))


def _rows(kind: HostKind) -> Iterator[tuple[str, str]]:
    yield _hosts_row(kind.hosts)
    yield "System", _listed(kind.product, kind.os, f"Linux {kind.kernel}")
    yield "CPU", _cpu(kind.cpu)
    yield "Memory", format_bytes(kind.memory_bytes)
    for number, gpu in enumerate(kind.gpus or ()):
        yield f"GPU {number}", _gpu(gpu)
    if not kind.gpus:
        yield "GPUs", "none that NVIDIA's driver shows"
    for interface in kind.network:
        yield "Network", _interface(interface)
    if kind.data:
        yield from _storage_rows(kind.data)
    yield "Software", _listed(*(f"{name} {version}" for name, version in kind.software.to_json().items()))


def _describe(info: _SystemInfo) -> str:
    return "\n\n".join(columns([(name, printable(text)) for name, text in _rows(kind)]) for kind in info.system)
