"""A kind of host and its mounts, in a buyer's words."""

from collections import Counter
from collections.abc import Iterator

from dlio.report.amounts import amount
from dlio.results.models.system import HostKind, Storage
from dlio.units import format_bytes, named

Row = tuple[str, str | None]


def _joined(*parts: object) -> str:
    return ", ".join(str(part) for part in parts if part)


def _mount(name: str, storage: Storage) -> Iterator[Row]:
    yield f"{name}: file system", _joined(storage.file_system, storage.size_bytes and format_bytes(storage.size_bytes))
    yield f"{name}: mount", " on ".join(filter(None, (storage.source, storage.mount_point)))
    yield f"{name}: mount options", _joined(*storage.options or ())
    yield f"{name}: read-ahead", None if storage.read_ahead_bytes is None else format_bytes(storage.read_ahead_bytes)
    scheduler = storage.scheduler and f"scheduler {storage.scheduler}"
    yield f"{name}: device", _joined(storage.disk_model, storage.rotational and "reported as rotating", scheduler)


def _rows(host: HostKind) -> Iterator[Row]:
    cpu = host.cpu
    yield "Names", named(host.hosts)
    yield "Product", host.product
    yield "CPU", _joined(cpu.model or cpu.architecture, f"{cpu.usable_threads:g} usable threads", cpu.governor)
    yield "Memory", format_bytes(host.memory_bytes)
    gpus = Counter(_joined(gpu.name, f"driver {gpu.driver}") for gpu in host.gpus or ())
    yield "GPUs", "; ".join(f"{count} \u00d7 {gpu}" for gpu, count in gpus.items())
    for link in host.network:
        speed = link.bits_per_second and amount("bits_per_second", link.bits_per_second)
        yield f"Network {link.name}", _joined(speed, link.mtu and f"MTU {link.mtu}")
    yield "Operating system", _joined(host.os, f"kernel {host.kernel}")
    yield "Software", f"dlio {host.software.dlio}, Python {host.software.python}"
    if host.data:
        yield from _mount("Data", host.data)
    if host.checkpoints and host.checkpoints == host.data:
        yield "Checkpoints: mount", "the same as the data's"
    elif host.checkpoints:
        yield from _mount("Checkpoints", host.checkpoints)


def system_rows(host: HostKind) -> list[tuple[str, str]]:
    """Return names and values, without what is unknown."""
    return [(name, value) for name, value in _rows(host) if value]
