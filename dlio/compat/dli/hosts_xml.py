"""Reads DLI's `Computers` XML as the hosts of a sweep."""

from dataclasses import replace

from dlio.compat.dli.safe_xml import parse_xml
from dlio.errors import UsageError
from dlio.study.launch.hosts import Host, parse_host

_MOUNTS = {"DatasetFolder": "/media/datasets", "ModelFolder": "/media/models"}  # where DLI's containers see them


def read_computers(xml: str, place: str, warnings: list[str]) -> list[Host]:
    hosts = list[Host]()
    unused = set[str]()
    for computer in parse_xml(xml, place).iter("Computer"):
        # Older files have BenchmarkConfig where newer ones have Benchmark/Config.
        pairs = [(field.tag, field.text) for field in computer if not len(field)]
        pairs += [(field.tag + inner.tag, inner.text) for field in computer for inner in field]
        fields = {tag: text.strip() for tag, text in pairs if text and text.strip()}
        address = fields.pop("IP", "")
        login = fields.pop("Login", None)
        if not address:
            raise UsageError(f"Computer {len(hosts) + 1} of {place} has no IP.")
        address = f"[{address}]" if address.count(":") > 1 and "[" not in address else address
        executor = fields.pop("BenchmarkExecutor", "host_machine")
        if executor not in ("host_machine", "docker_container"):
            raise UsageError(f"the executor {executor!r} in {place} should be host_machine or docker_container.")
        host = replace(
            parse_host(f"{login}@{address}" if login else address, place),
            folder=fields.pop("DownloadFolder", None),
            config=fields.pop("BenchmarkConfig", None),
            mounts=tuple(f"{fields.pop(tag)}:{inside}" for tag, inside in _MOUNTS.items() if tag in fields),
            in_container=executor == "docker_container",
            system=fields.pop("OS", "linux").lower(),
        )
        hosts.append(host)
        unused |= fields.keys()
    if unused:
        warnings.append(f"{', '.join(sorted(unused))} in {place}: not used. ssh logs in with your keys.")
    return hosts
