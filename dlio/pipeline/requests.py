"""Chooses the rules by which the pieces of a window become requests. `stages.py` explains these terms."""

from dlio._native.ranges import RequestRules
from dlio.formats.base import WIDEST_GAP_BYTES
from dlio.pipeline.epoch_context import EpochContext


def joins_samples(context: EpochContext) -> bool:
    return context.settings.reader.access == "stream" or context.index.stream_compressed


def request_rules(context: EpochContext, block: int, threads: int) -> RequestRules:
    index = context.index
    joins = joins_samples(context)
    return RequestRules(
        index.counts,
        None if index.stream_compressed or index.by_library else index.file_bytes,
        longest=context.sizing.longest_request if joins else 0,
        widest_gap=WIDEST_GAP_BYTES if joins else -1,
        block=block,
        threads=threads,
        streams=joins and not index.stream_compressed,
    )
