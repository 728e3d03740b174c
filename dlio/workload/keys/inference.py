"""What the keys of the inference phases, and of a replay, have in common.

Such a phase has one name for its switch in `workflow`, its section of keys and its part of the result.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from dlio.workload.keys import UnusedKeyRule, completed
from dlio.workload.section import Section

if TYPE_CHECKING:
    from dlio.workload.schema import Workload

INFERENCE_PHASES: tuple[str, ...] = ("kv_cache", "model_load", "replay")


class InferenceKeys(Section):
    """A subclass declares `folder` as a `Place`, `odirect`, and its other keys."""

    folder: str

    def writes(self) -> bool:
        """Return whether the phase may write to its folder."""
        return True

    def input_files(self) -> list[str]:
        """Return the local files that it reads outside its folder."""
        return []

    def shared_keys(self) -> tuple[str, ...]:
        """Return the keys of other sections that it heeds, such as `reader.odirect`."""
        return ()

    def unused_key_rules(self, workload: "Workload") -> list[UnusedKeyRule]:
        """Return the cases in which its own keys have no effect, although it runs."""
        return []


def inference_sections(workload: "Workload") -> dict[str, InferenceKeys]:
    """Return the keys of each inference phase that the workload asks for, by the phase's name."""
    return {name: getattr(workload, name) for name in INFERENCE_PHASES if getattr(workload.workflow, name)}


def without_refused_odirect(
    workload: "Workload", stated: Mapping[str, object], overridden: Mapping[str, object]
) -> "Workload":
    """Keep the phases from choosing O_DIRECT by themselves where the user wrote `reader.odirect=false`.

    That is also the default, so only the keys as they were `stated` can tell. A stored result states every key, the
    phase's own `odirect` too, and so refuses nothing unless the key is `overridden`.
    """
    if workload.reader.odirect or stated.get("reader.odirect") is None:
        return workload
    keys = (f"{name}.odirect" for name in inference_sections(workload))
    unset = [key for key in keys if key not in stated or (stated[key] is None and "reader.odirect" in overridden)]
    return completed(workload, dict.fromkeys(unset, False))
