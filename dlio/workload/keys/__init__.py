"""The larger sections of a workload, each with the cases in which its keys have no effect."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

Idle = tuple[bool, tuple[str, ...], str]  # whether it applies, the keys that then do nothing, and why


def declare(default: Any, meaning: str, **limits: Any) -> Any:
    return Field(default, description=meaning, **limits)


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True, defer_build=True)
