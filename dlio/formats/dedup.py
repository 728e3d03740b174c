"""How a generated dataset repeats itself to reach `dataset.dedup_ratio`. Stored datasets depend on this choice."""

from collections.abc import Iterator
from typing import NamedTuple

from dlio._native.content import Content
from dlio.errors import UsageError

_BEYOND_A_WINDOW_BYTES = 64 << 10  # deflate and LZ4 do not see a repeat from this far back
_MANY_DRAWS = 1000  # the sizes of so many samples average out


class DedupPattern(NamedTuple):
    """The arguments of `Content` that say what repeats."""

    group: int = 1
    distinct: int = 1
    repeats: float = 1
    least_grain: int = 512


def _ways(
    ratio: float, files: int, rows: int, size: int, varies_by: str | None
) -> Iterator[tuple[DedupPattern, float]]:
    """Yield each way with the ratio that it gives, first those that a store with large blocks can find."""

    def whole(count: int, samples_each: int) -> Iterator[tuple[DedupPattern, float]]:
        distinct = max(1, round(count / ratio))
        if not varies_by or count % distinct == 0 or distinct >= _MANY_DRAWS:
            yield DedupPattern(count * samples_each, distinct * samples_each), count / distinct

    def within_samples(grain: int) -> tuple[DedupPattern, float]:
        copies = DedupPattern(repeats=ratio, least_grain=grain)
        return copies, size / Content(0, 1, *copies).period_of(size)

    yield from whole(files, rows)
    if size / ratio >= _BEYOND_A_WINDOW_BYTES:
        yield within_samples(4096)
    yield from whole(rows if varies_by == "file" else files * rows, 1)
    yield within_samples(512)


def choose_copies(ratio: float, files: int, rows: int, size: int, varies_by: str | None) -> DedupPattern:
    """`rows` are the samples of a file, and `varies_by` is "sample" or "file" where their size is not constant."""
    if ratio == 1:
        return DedupPattern()
    ways = list(_ways(ratio, files, rows, size, varies_by))
    for tolerance in (0.03, 0.09):
        for copies, reached in ways:
            if abs(reached / ratio - 1) <= tolerance:
                return copies
    raise UsageError(
        f"dataset.dedup_ratio is {ratio:g}, which {files * rows} samples of {size} bytes cannot reach to within 10%. "
        "Ask for more samples or larger ones."
    )
