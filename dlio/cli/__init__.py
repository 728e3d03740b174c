"""The `dlio` command: one module for each subcommand, one for the flags of 2020, and one for DLIO's line."""

import sys
from collections.abc import Sequence

import dlio
from dlio.importing import collector_paused


def script() -> int:
    """The `dlio` command, as the process's only work."""
    modules_before = set(sys.modules)
    status = main()
    if "dlio.cli.dispatch" in sys.modules:  # Printing the version has loaded nothing that is slow to free.
        from dlio.cli.leaving import leave_if_safe

        leave_if_safe(status, modules_before)
    return status


def benchmark_main() -> int:
    """The `dlio_benchmark` command."""
    return main(as_dlio_benchmark=True)


def main(arguments: Sequence[str] | None = None, *, as_dlio_benchmark: bool = False) -> int:
    """Run a command line, and return the exit status."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    if words == ["--version"]:
        print(f"dlio {dlio.__version__}")
        return 0
    if words[:1] == ["record"] and not as_dlio_benchmark:
        from dlio.cli import record

        return record.main(words[1:])
    with collector_paused():
        from dlio.cli.dispatch import execute

    return execute(words, owns_process=arguments is None, as_dlio_benchmark=as_dlio_benchmark)
