"""`dlio sysinfo`."""

from collections.abc import Iterator, Sequence
from typing import Any

from dlio.cli.arguments import Parser, load
from dlio.cli.terminal import Terminal
from dlio.cli.text import columns
from dlio.compat.dlbs.sys_info import SOURCES, inventory
from dlio.errors import UsageError
from dlio.phases.places import data_backend, folder_of
from dlio.report.formatting import printable
from dlio.results.system import describe_system
from dlio.units import format_bytes, plural

_MOST_NAMES = 8


def main(words: Sequence[str], terminal: Terminal) -> None:
    description = "Describe this host, or those of all ranks, and the storage under a folder. Each result has the same."
    parser = Parser("dlio sysinfo", description, terminal, keys=False)
    parser.add_argument("path", nargs="?", default=".", metavar="PATH", help="a data folder (the current one)")
    also = f"with --json, add what these say on rank 0's host, as DLBS's exp.sys_info does: {','.join(SOURCES)}"
    parser.add_argument("--sources", metavar="NAME,...", default="", help=also)
    options = parser.parse_args(words)
    cluster = terminal.cluster
    if options.sources and not options.json:
        parser.error("--sources needs --json")
    backend = data_backend(load(None, {"dataset.data_folder": options.path}, options, terminal))
    path = backend.place
    with cluster.together():
        if not backend.may_exist(path):
            raise UsageError(f"there is no {path}. Name a file or a folder on the storage to describe.")
        more, warnings = cluster.first(lambda: inventory(options.sources))
        found = {
            "schema": 1,
            "system": describe_system(cluster, folder_of(backend, path)),
            **more,
            "warnings": warnings,
        }
    terminal.answer(found, _describe)


def _listed(*parts: Any) -> str:
    return ", ".join(part for part in parts if part) or "unknown"


def _sized(size: int | None, words: str = "") -> str | None:
    return None if size is None else format_bytes(size) + words


def _rows(kind: dict[str, Any]) -> Iterator[tuple[str, str]]:
    hosts = kind["hosts"]
    cpu = kind["cpu"]
    data = kind["data"]
    more = len(hosts[_MOST_NAMES:])
    yield "Hosts" if hosts[1:] else "Host", _listed(*hosts[:_MOST_NAMES]) + f" and {more:,} more" * bool(more)
    yield "System", _listed(kind["product"], kind["os"], f"Linux {kind['kernel']}")
    counts = (cpu[f"{name}s"] and plural(cpu[f"{name}s"], name) for name in ("core", "thread"))
    yield "CPU", _listed(cpu["model"], cpu["architecture"], *counts, cpu["governor"] and f"{cpu['governor']} governor")
    yield "Memory", format_bytes(kind["memory_bytes"])
    for index, gpu in enumerate(kind["gpus"] or ()):
        power = gpu["power_limit_watts"] and f"up to {gpu['power_limit_watts']:.0f} W"
        yield f"GPU {index}", _listed(gpu["name"], _sized(gpu["memory_bytes"]), power, f"driver {gpu['driver']}")
    if not kind["gpus"]:
        yield "GPUs", "none that NVIDIA's driver shows"
    for link in kind["network"]:
        speed = link["bits_per_second"] and f"{link['bits_per_second'] / 1e9:g} Gbit/s"
        yield "Network", _listed(link["name"], speed, f"MTU {link['mtu']}")
    place = data["mount_point"] and f"{data['source']} on {data['mount_point']}"
    yield "File system", _listed(data["file_system"], place, _sized(data["size_bytes"]))
    if data["options"]:
        yield "Mount options", _listed(*data["options"])
        medium = {True: "rotational", False: "not rotational"}.get(data["rotational"])
        tuning = data["scheduler"] and f"scheduler {data['scheduler']}", _sized(data["read_ahead_bytes"], " read ahead")
        yield "Device", _listed(data["disk_model"], medium, *tuning)
    yield "Software", _listed(*(f"{name} {version}" for name, version in kind["software"].items()))


def _describe(found: dict[str, Any]) -> str:
    return "\n\n".join(columns([(name, printable(text)) for name, text in _rows(kind)]) for kind in found["system"])
