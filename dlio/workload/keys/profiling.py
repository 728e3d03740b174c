"""The keys of `profiling`."""

from typing import TYPE_CHECKING, Annotated, Literal

from dlio.workload.keys import UnusedKeyRule
from dlio.workload.keys.real_model import RUNTIMES, WORKER_FRAMEWORKS, is_real
from dlio.workload.section import Section, declare
from dlio.workload.values import Count, Folder, OneOrMany, Word

if TYPE_CHECKING:
    from dlio.workload.schema import Workload

DARSHAN_VARIABLE = "DLIO_DARSHAN"


class ProfilingKeys(Section):
    logdir: Folder = declare("logdir", "Where the profilers' files go, in a new folder for each run.")
    profiler: Annotated[Literal["none", "iostat", "darshan", "tensorboard", "all"], Word] = declare(
        "none", "What runs beside the trace and the scalars: the monitor, Darshan, a real step's own profiler, or all."
    )
    steps: Count = declare(5, "The first steps, which a framework's own profiler records.")
    iostat_devices: Annotated[tuple[str, ...], OneOrMany] = declare((), "The disks that `iostat` sums. None: all.")


def wants(workload: "Workload", profiler: str) -> bool:
    return workload.workflow.profiling and workload.profiling.profiler in (profiler, "all")


def monitor_seconds(workload: "Workload") -> float:
    """Return the time between the monitor's samples, or 0. DLIO's iostat takes one each second."""
    return workload.monitor.frequency or float(wants(workload, "iostat"))


def disks(workload: "Workload") -> list[str]:
    return [name.removeprefix("/dev/") for name in workload.profiling.iostat_devices if wants(workload, "iostat")]


def unused_key_rules(workload: "Workload") -> list[UnusedKeyRule]:
    keys = tuple(f"profiling.{name}" for name in ProfilingKeys.declared)
    return [
        (not workload.workflow.profiling, keys, "workflow.profiling is false"),
        (not wants(workload, "iostat"), ("profiling.iostat_devices",), "profiling.profiler is not iostat"),
        (not wants(workload, "tensorboard"), ("profiling.steps",), "profiling.profiler is not tensorboard"),
        (not is_real(workload), ("profiling.steps",), "the step is emulated"),
        (
            workload.framework in (*RUNTIMES, *WORKER_FRAMEWORKS),
            ("profiling.steps",),
            f"{workload.framework}'s own profiler is not run",
        ),
    ]
