"""Ends the command's process without freeing each of its objects, which would be a twentieth of a short run."""

import atexit
import os
import sys
import threading
from collections.abc import Collection
from contextlib import suppress

# These hold nothing that must be closed or flushed by then. Other code may, such as MPI, a plug-in or a user's model.
_TIDY_PACKAGES = {
    *("dlio", "numpy", "psutil", "yaml", "rich", "h5py", "isal", "zstandard", "cython_runtime"),
    *("pydantic", "pydantic_core", "annotated_types", "typing_extensions", "typing_inspection"),
}
_GENERATED_MODULES = ("_cython_", "_sysconfigdata_", "_dlio_memoryviews")


def _has_loaded_other_code(modules_before: Collection[str]) -> bool:
    packages = {name.partition(".")[0] for name in list(sys.modules) if name not in modules_before}
    return any(not name.startswith(_GENERATED_MODULES) for name in packages - sys.stdlib_module_names - _TIDY_PACKAGES)


def leave_if_safe(status: int, modules_before: Collection[str]) -> None:
    """Run the exit handlers and end the process. Return instead if anything may depend on Python's orderly exit."""
    is_observed = sys.gettrace() or sys.getprofile() or sys.flags.inspect or os.environ.get("LD_PRELOAD")
    has_workers = any(not thread.daemon for thread in threading.enumerate() if thread is not threading.main_thread())
    if is_observed or has_workers or _has_loaded_other_code(modules_before):
        return
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with suppress(OSError, ValueError):
            if stream:
                stream.flush()
    os._exit(status)
