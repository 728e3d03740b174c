"""What the keys of the inference phases have in common.

Such a phase has one name for its switch in `workflow`, its section of keys and its part of the result.
"""

from typing import TYPE_CHECKING

from dlio.workload.keys import Section, UnusedKeyRule

if TYPE_CHECKING:
    from dlio.workload.schema import Workload

INFERENCE_PHASES: tuple[str, ...] = ("kv_cache", "model_load")


class InferenceKeys(Section):
    """A subclass declares `folder` as a `Place`, and its other keys."""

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
