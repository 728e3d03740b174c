"""Checkpoints: when they are due, and what each rank writes."""

from dlio.checkpoint.simple import Checkpointer, check_place, check_room, due_steps, plan_checkpoints

__all__ = ["Checkpointer", "check_place", "check_room", "due_steps", "plan_checkpoints"]
