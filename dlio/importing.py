"""Keeps the garbage collector out of imports, where it would be a tenth of the start-up time and find nothing."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# The command's own value of OPENBLAS_NUM_THREADS, for NumPy's import. OpenBLAS reads it as 1. The spelling tells it
# from a user's 1, also in the runs that a sweep starts, so that only the user's reaches a worker.
ONE_BLAS_THREAD = "01"


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the collector for a short block that may import. Its state is the same afterwards."""
    was_enabled = gc.isenabled()
    modules = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        # This pair moves the new objects to the oldest generation, which saves two passes over them. It would also
        # thaw what the program has frozen.
        if len(sys.modules) > modules and not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()
