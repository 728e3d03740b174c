"""Keeps the garbage collector out of imports, where it would be a tenth of the start-up time and find nothing."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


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
