"""Checkpoints in the words of `dlio run` and `dlio plan`."""

from typing import Any

from dlio.results.checkpoints import describe_place
from dlio.units import format_bytes, format_seconds, plural


def _moved(entries: list[dict[str, Any]], size: int, seconds: float) -> str:
    text = f"{len(entries):,}, {format_bytes(size)} in {format_seconds(seconds)}: {format_bytes(size / seconds)}/s"
    times = [entry["seconds"] for entry in entries]
    return text + (f", each {format_seconds(min(times))} to {format_seconds(max(times))}" if times[1:] else "")


def _cost(overlap: dict[str, Any]) -> str:
    def side(steps: dict[str, Any]) -> str:
        stall = format_seconds(max(0, steps["stall_seconds_per_step"]))
        return f"{steps['samples_per_second']:,.1f} samples/s and a wait of {stall} a step"

    return f"{side(overlap['during_writes'])} during writes; {side(overlap['between_writes'])} between them"


def result_rows(result: dict[str, Any]) -> list[tuple[str, str]]:
    section = result["checkpoint"]
    rows = []
    if section["write_seconds"]:
        written = _moved(section["writes"], section["bytes_written"], section["write_seconds"])
        rows.append(("Checkpoints", f"{written}; {'durable' if section['durable'] else 'not durable'}"))
    if section["read_seconds"]:
        share = section["cached_percent"]
        cached = "" if share is None else f", {share:.0f}% from memory"
        read = _moved(section["reads"], section["bytes_read"], section["read_seconds"])
        rows.append(("Restores", f"{read}; verified{cached}"))
    if rows:
        rows.append(("Checkpoint folder", describe_place(section)))
    if rows and section["subset"]:
        rows.append(("Subset", f"the shares of {result['ranks']:,} of {section['whole_ranks']:,} ranks"))
    if overlap := section["asynchronous"]:
        last = f", and {format_seconds(overlap['drain_seconds'])} for the last" if overlap["drain_seconds"] else ""
        blocked = f"{format_seconds(section['blocked_seconds'])}, by asynchronous checkpoints{last}"
        rows.append(("Training blocked", blocked))
        if overlap["slowdown_percent"] is not None:
            rows.append(("Cost to readers", _cost(overlap)))
    return rows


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
