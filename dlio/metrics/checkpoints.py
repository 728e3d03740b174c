"""What a rank counts of its checkpoints, and their section of the result."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from dlio.workload import Workload

if TYPE_CHECKING:
    from dlio.metrics.tally import RankTally


@dataclass
class Checkpointing:
    count: int = 0
    bytes_written: int = 0
    write_seconds: float = 0


def checkpoint_section(workload: Workload, tallies: Sequence["RankTally"]) -> tuple[dict[str, Any], list[str]]:
    """Return the section, and warnings."""
    ranks = [tally.checkpointing for tally in tallies]
    return {
        "count": min(rank.count for rank in ranks),
        "bytes_written": sum(rank.bytes_written for rank in ranks),
        "write_seconds": max(rank.write_seconds for rank in ranks) if any(rank.count for rank in ranks) else None,
        "bytes_read": 0,
        "read_seconds": None,
    }, []
