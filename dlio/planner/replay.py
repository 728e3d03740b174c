"""What the replay of a trace would make, read and write."""

from dlio.errors import DlioError
from dlio.phases.replay.checks import buffer_bytes, check_folder, check_ranks, load_script
from dlio.planner.models import PlannedReplay
from dlio.workload import Workload


def plan_replay(workload: Workload, ranks: int) -> tuple[PlannedReplay, list[str]]:
    """Return a plan's section, and warnings. It reads the trace."""
    script = load_script(workload)
    check_ranks(script, ranks)
    warnings = list(script.warnings)
    try:
        check_folder(workload, script)
    except DlioError as refusal:  # This is only a warning, since the run may be meant for another host.
        warnings.append(f"A run here would be refused: {refusal}")
    return PlannedReplay(
        job=script.describe(),
        folder=workload.replay.folder,
        space_bytes=script.initial.bytes + script.peak_written_bytes,
        memory_bytes=int(buffer_bytes(script, ranks).max()),
    ), warnings
