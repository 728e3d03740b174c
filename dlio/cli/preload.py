"""Restarts this process with Darshan's library preloaded. That must come before MPI starts."""

import os
import sys


def preload(library: str) -> None:
    """Return only if the library is preloaded already, or is missing. A run that needs it then says so."""
    path = os.path.abspath(library)
    loaded = os.environ.get("LD_PRELOAD", "")
    if path not in loaded and os.path.isfile(path):
        # Darshan stays off until a run starts it.
        changes = {"LD_PRELOAD": f"{path}:{loaded}".rstrip(":"), "DARSHAN_DISABLE": "1"}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | changes)
