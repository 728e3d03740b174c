"""Starts this process again with Darshan's library preloaded: before MPI starts, and so before a workload is read."""

import os
import sys


def preload(library: str) -> None:
    """Return if it is preloaded already, or cannot be, which a run that asks for Darshan then says."""
    path = os.path.abspath(library)
    loaded = os.environ.get("LD_PRELOAD", "")
    if path not in loaded and os.path.isfile(path):
        # Darshan stays off until a run starts it.
        changes = {"LD_PRELOAD": f"{path}:{loaded}".rstrip(":"), "DARSHAN_DISABLE": "1"}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | changes)
