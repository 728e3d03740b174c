"""Plans windows of samples that are stored in groups and wanted in their order. Each is a view of a decoded group."""

from collections.abc import Iterator

from dlio._native.group_spans import SpanPlanner
from dlio.pipeline.decoding import OnDamage
from dlio.pipeline.epoch_context import EpochContext
from dlio.pipeline.group_loading import GroupLoader


class GroupPlanner:
    """Plans the windows of one key in one epoch, on the event loop's thread."""

    def __init__(
        self, context: EpochContext, threads: int, on_damage: OnDamage | None, serials: Iterator[int], *, is_alone: bool
    ) -> None:
        """It `is_alone` if a sample has no other key."""
        reader = context.settings.reader
        self.loader = GroupLoader(context, for_views=True)
        self.plan = SpanPlanner(
            context.index,
            self.loader.job,
            on_damage,
            serials,
            jobs_a_window=max(threads, reader.computation_threads or 1, reader.read_threads),
            # On its way straight to the queue, a table is only measured and sliced.
            lazy=is_alone and self.loader.passes_through and not on_damage,
        ).plan
