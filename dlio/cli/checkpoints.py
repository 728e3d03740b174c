"""Checkpoints in the words of `dlio run` and `dlio plan`."""

from typing import Any

from dlio.units import format_bytes, format_seconds


def result_rows(result: dict[str, Any]) -> list[tuple[str, str]]:
    section = result["checkpoint"]
    if not section["count"]:
        return []
    size, took = format_bytes(section["bytes_written"]), format_seconds(section["write_seconds"])
    return [("Checkpoints", f"{section['count']:,}, {size} in {took}")]


def plan_rows(planned: dict[str, Any]) -> list[tuple[str, str]]:
    section = planned["checkpoint"]
    if not section["count"]:
        return []
    return [("Checkpoints", f"{section['count']:,} of {format_bytes(section['bytes_per_checkpoint'])}")]
