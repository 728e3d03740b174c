"""Checkpoints: their sizes, when they are due, and how they are written and restored."""

from dlio.checkpoint.checkpointer import Checkpointer
from dlio.checkpoint.planning import check_place, check_room, plan_checkpoints, ranks_needed, ranks_that_fit
from dlio.checkpoint.schedule import due_steps

__all__ = [
    "Checkpointer",
    "check_place",
    "check_room",
    "due_steps",
    "plan_checkpoints",
    "ranks_needed",
    "ranks_that_fit",
]
