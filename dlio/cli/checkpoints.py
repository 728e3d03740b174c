"""Checkpoints in the words of `dlio plan`."""

from typing import Any

from dlio.units import format_bytes, plural


def plan_rows(planned: dict[str, Any]) -> list[tuple[str, str]]:
    section = planned["checkpoint"]
    if not section["count"] and not section["read_count"]:
        return []
    each = format_bytes(section["bytes_per_checkpoint"])
    ranks = plural(section["ranks"], "rank")
    if section["ranks"] < section["whole_ranks"]:
        ranks = f"{section['ranks']:,} of {section['whole_ranks']:,} ranks (a subset)"
    rows = [("Model", f"{section['parameters']:,} parameters")] if section["parameters"] else []
    if section["count"]:
        space = format_bytes(section["space_bytes"])
        rows.append(("Checkpoints", f"{section['count']:,} of {each}, which need {space} of space"))
    if section["read_count"]:
        rows.append(("Restores", f"{section['read_count']:,} of {each}"))
    held = ", which torch.save needs in memory" if section["tensor_memory_bytes"] else ""
    return [*rows, ("Shares", f"of {ranks}; the largest is {format_bytes(section['largest_rank_bytes'])}{held}")]
