"""The hosts that a sweep runs on, from a list of names or from a file."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass

from dlio.errors import UsageError
from dlio.study.launch.url_files import read_text, shown

# It matches nothing that ssh would take for an option, or that a ProxyCommand's shell would act on.
_HOST = re.compile(r"(?:(\w[\w.@+-]*)@)?(?:(\w[\w.-]*)|\[([\da-fA-F:.]+)\])(?::([1-9]\d{0,4}))?", re.ASCII)


@dataclass(frozen=True)
class Host:
    """A machine to reach by ssh. Only an XML file of hosts sets the fields that have defaults."""

    name: str
    address: str
    user: str | None
    port: str | None
    folder: str | None = None  # where to install and work
    config: str | None = None  # the sweep that this host runs
    mounts: tuple[str, ...] = ()
    in_container: bool = False
    system: str = "linux"


HostsReader = Callable[[str, str, list[str]], list[Host]]  # takes a file's text, its name, and warnings to add to


def read_hosts(source: str, read_xml: HostsReader, warnings: list[str]) -> list[Host]:
    """Return the hosts that `source` lists, or those in the file or at the URL that it names."""
    if os.path.isfile(source) or "/" in source or source.endswith((".xml", ".txt")):
        place = shown(source)
        text = read_text(source, warnings)
        if text.lstrip().startswith("<"):
            hosts = read_xml(text, place, warnings)
        else:
            hosts = [parse_host(name, place) for name in _names(re.sub(r"#[^\r\n]*", "", text))]
    else:
        place = "--hosts"
        hosts = [parse_host(name, place) for name in _names(source)]
    names = [host.name for host in hosts]
    if not names:
        raise UsageError(f"{shown(source) or '--hosts'} names no host.")
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise UsageError(f"{place} names {twice} twice. Two sweeps on one host would slow each other.")
    return hosts


def _names(text: str) -> list[str]:
    return text.replace(",", " ").split()


def parse_host(name: str, place: str) -> Host:
    if not (match := _HOST.fullmatch(name)):
        name = re.sub("(?s):.*@", ":***@", name)
        raise UsageError(f"{name!r} in {place} should look like HOST, USER@HOST or USER@HOST:PORT.")
    user, address, address6, port = match.groups()
    return Host(name, address or address6, user, port)
