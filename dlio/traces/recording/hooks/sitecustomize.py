"""Python imports this as it starts in a job that `dlio record` runs, because this folder leads PYTHONPATH.

That is the job's own Python, which need not have dlio and may be as old as 2.7. It is left with the path and the
sitecustomize that it would have had.
"""

import os
import sys

if __name__ == "sitecustomize":
    if sys.version_info >= (3, 7):  # noqa: UP036
        __import__("_dlio_imports").watch()
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    _own = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", _own)
