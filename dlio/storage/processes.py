"""Names a process in a small file, so that another run can tell whether it is still alive."""

import json
import os
import socket
from collections.abc import Mapping
from contextlib import suppress

import psutil


def this_process() -> dict[str, object]:
    """Return what names this process to others. Containers may share a host's name, and number processes apart."""
    return {"host": socket.gethostname(), "pid": os.getpid(), "namespace": os.readlink("/proc/self/ns/pid")}


def has_ended(process: Mapping[str, object]) -> bool:
    """Return whether a process is known to be gone, as one on this host can be."""
    here = this_process()
    if process.get("host") != here["host"] or process.get("namespace", here["namespace"]) != here["namespace"]:
        return False
    number = process.get("pid")
    try:
        return isinstance(number, int) and psutil.Process(number).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
    except (psutil.Error, ValueError):
        return False


def process_in(data: bytes) -> dict[str, object]:
    """Return the process that a file names. One that cannot be made out is taken to be alive elsewhere."""
    with suppress(ValueError):
        if isinstance(process := json.loads(data), dict):
            return process
    return {}
