"""The hosts that a sweep runs on: names, a file of names, or DLI's `Computers` XML."""

import os
import re
from dataclasses import dataclass, replace
from xml.etree.ElementTree import Element

from dlio.errors import UsageError
from dlio.study.launch.url_files import read_bytes, read_text, shown
from dlio.study.safe_xml import parse_xml

# Nothing that ssh would take for an option, or that a ProxyCommand's shell would act on.
_HOST = re.compile(r"(?:(\w[\w.@+-]*)@)?(?:(\w[\w.-]*)|\[([\da-fA-F:.]+)\])(?::([1-9]\d{0,4}))?", re.ASCII)
_MOUNTS = {"DatasetFolder": "/media/datasets", "ModelFolder": "/media/models"}  # where DLI's containers see them


@dataclass(frozen=True)
class Host:
    name: str
    address: str
    user: str | None
    port: str | None
    # From DLI's XML:
    folder: str | None = None
    config: str | None = None
    mounts: tuple[str, ...] = ()
    in_container: bool = False
    system: str = "linux"


def read_hosts(source: str, warnings: list[str]) -> list[Host]:
    if os.path.isfile(source) or "/" in source or source.endswith((".xml", ".txt")):
        data = read_bytes(source)
        place = shown(source)
        if data.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith(b"<"):
            hosts = _computers(parse_xml(data, place), place, warnings)
        else:
            hosts = [_host(name, place) for name in _names(re.sub("#.*", "", read_text(source)))]
    else:
        hosts = [_host(name, place := "--hosts") for name in _names(source)]
    names = [host.name for host in hosts]
    if not names:
        raise UsageError(f"{shown(source) or '--hosts'} names no host.")
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise UsageError(f"{place} names {twice} twice. Two sweeps on one host would slow each other.")
    return hosts


def _names(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _host(name: str, place: str) -> Host:
    if not (match := _HOST.fullmatch(name)):
        name = re.sub("(?s):.*@", ":***@", name)
        raise UsageError(f"{name!r} in {place} should look like HOST, USER@HOST or USER@HOST:PORT.")
    user, address, address6, port = match.groups()
    return Host(name, address or address6, user, port)


def _computers(root: Element, place: str, warnings: list[str]) -> list[Host]:
    hosts = list[Host]()
    unused = set[str]()
    for computer in root.iter("Computer"):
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
            _host(f"{login}@{address}" if login else address, place),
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
