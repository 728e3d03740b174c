"""How a KV cache's run is shown."""

from collections.abc import Iterator, Sequence
from typing import ClassVar

from dlio.documents import Json
from dlio.report.figure import Figure
from dlio.report.plotting import (
    BLUE,
    GREEN,
    GREY,
    MIB,
    NAMES_AXIS,
    ORANGE,
    PURPLE,
    chart,
    histogram_chart,
    line_trace,
    scaled,
)
from dlio.report.views.base import Mood, PhaseView, Row
from dlio.results.models.kv_cache import KvCache, PlannedKvCache
from dlio.results.models.steps import Spread
from dlio.units import format_bytes, format_rate, format_seconds, plural

_PAGE_CACHE = {"bypassed": "with O_DIRECT", "evicted": "evicted from the page cache", "kept": "kept in the page cache"}


def _times(times: Spread) -> str:
    median, tail, longest = (format_seconds(seconds or 0) for seconds in (times.p50, times.p99, times.max))
    return f"median {median}, 99th percentile {tail}, longest {longest}"


class KvCacheView(PhaseView[KvCache, PlannedKvCache]):
    name = "kv_cache"
    title = "KV cache"
    figures = (
        Figure("kv_cache.first_token_seconds.p99", "First token p99", "ms", 1e3, lower_is_better=True),
        Figure("kv_cache.requests_per_second", "Requests", "/s"),
        Figure("kv_cache.hit_percent", "Hits", "%"),
        Figure("kv_cache.read_bytes_per_second", "Blocks read", "MiB/s", MIB),
        Figure("kv_cache.write_bytes_per_second", "Blocks written", "MiB/s", MIB),
        Figure("kv_cache.speedup", "Over recomputing", "x"),
    )
    more_figures = (
        Figure("kv_cache.load_seconds.mean", "Prefix load", "ms", 1e3, lower_is_better=True),
        Figure("kv_cache.load_seconds.p99", "Prefix load p99", "ms", 1e3, lower_is_better=True),
        Figure("kv_cache.store_seconds.mean", "Block store", "ms", 1e3, lower_is_better=True),
        Figure("kv_cache.cached_percent", "From the page cache", "%", lower_is_better=True),
    )
    # Where users or a trace set the pace, slower storage shows in the latency and not in the rate.
    deciding = ("kv_cache.requests_per_second", "kv_cache.load_seconds.mean")
    tiles: ClassVar = {
        "kv_cache.first_token_seconds.p99": ("First token, p99", format_seconds),
        "kv_cache.speedup": ("Loading over recomputing", "{:,.2f}x".format),
        "kv_cache.hit_percent": ("Blocks hit", "{:.1f}%".format),
        "kv_cache.requests_per_second": ("Requests a second", "{:,.1f}".format),
        "kv_cache.read_bytes_per_second": ("Blocks read", format_rate),
        "kv_cache.write_bytes_per_second": ("Blocks written", format_rate),
        "kv_cache.cached_percent": ("From the page cache", "{:.0f}%".format),
    }
    latencies: ClassVar = {
        "The first token": "kv_cache.first_token_seconds",
        "Loading a prefix": "kv_cache.load_seconds",
        "A prefill": "kv_cache.prefill_seconds",
        "Storing new blocks": "kv_cache.store_seconds",
        "A read request": "kv_cache.read_seconds",
        "A write request": "kv_cache.write_seconds",
        "An fsync": "kv_cache.fsync_seconds",
    }

    def plan_rows(self, planned: PlannedKvCache) -> Iterator[Row]:
        size = format_bytes(planned.block_bytes)
        files = (
            f"blocks of {planned.block_tokens:,} tokens, {size}" if planned.block_tokens else f"turns of up to {size}"
        )
        yield "KV cache", f"{planned.bytes_per_token:,} bytes a token; {files}; in {planned.folder}"
        requests = ["as many as are served" if planned.requests is None else f"{planned.requests:,}"]
        if planned.users:
            requests.append(f"from {plural(planned.users, 'user')}")
        if planned.seconds:
            requests.append(f"in {format_seconds(planned.seconds)}")
        yield "Requests", ", ".join(requests)
        if planned.blocks_requested is not None:
            yield "Blocks", f"{planned.blocks_requested:,} requested, up to {planned.blocks_hit:,} of them cached"
        for name, moved, needed in (
            ("Read", planned.bytes_read, planned.read_bytes_per_second_needed),
            ("Written", planned.bytes_written, planned.write_bytes_per_second_needed),
        ):
            if moved is not None:
                yield (
                    name,
                    f"about {format_bytes(moved)}" + (f", at {format_rate(needed)} to keep up" if needed else ""),
                )
        yield "Space", format_bytes(planned.space_bytes) if planned.space_bytes else "up to 95% of what is free"
        yield "Memory a rank", f"up to {format_bytes(planned.memory_bytes_per_rank)} of tier and buffers"

    def summary_rows(self, part: KvCache) -> Iterator[Row]:
        files = f"blocks of {format_bytes(part.block_bytes)}" if part.block_bytes else "a file a turn"
        room = f" of {format_bytes(part.capacity_bytes)}" if part.capacity_bytes else ""
        how = f", {_PAGE_CACHE[part.page_cache]}" if part.page_cache else ""
        yield "KV cache", f"{files} on {part.file_system}{how}; held up to {format_bytes(part.peak_stored_bytes)}{room}"
        users = f" from {plural(part.users, 'user')}" if part.users else ""
        cut = f", {part.requests_unfinished:,} of them unfinished" if part.requests_unfinished else ""
        rates = f"{part.requests_per_second or 0:,.1f} a second, {part.output_tokens_per_second or 0:,.0f} tokens/s"
        yield "Requests", f"{part.requests:,}{users} in {format_seconds(part.seconds)}{cut}: {rates}"
        in_memory = f", {part.blocks_hit_in_memory:,} of them in memory" if part.blocks_hit_in_memory else ""
        hits = f"{part.blocks_hit:,} hit ({part.hit_percent or 0:.1f}%){in_memory}"
        changes = f"{part.blocks_written:,} written, {part.blocks_evicted:,} evicted"
        yield "Blocks", f"{part.blocks_requested:,} requested, {hits}; {changes}"
        cached = "" if part.cached_percent is None else f", {part.cached_percent:.0f}% from the page cache"
        yield "Read", f"{format_bytes(part.bytes_read)}, {format_rate(part.read_bytes_per_second)}; verified{cached}"
        yield "Written", f"{format_bytes(part.bytes_written)}, {format_rate(part.write_bytes_per_second)}"
        for name, times in (("Load", part.load_seconds), ("First token", part.first_token_seconds)):
            if times.p50 is not None:
                yield name, _times(times)
        if not part.block_bytes and part.storage_p95_seconds is not None:
            yield "Storage time", f"95th percentile {format_seconds(part.storage_p95_seconds)} a request"

    def headline(self, part: KvCache) -> tuple[Mood, str]:
        if part.target_met is False:
            return "poor", "The first token came too late"
        if part.speedup is None:
            return "plain", "Nothing was loaded from the cache"
        return ("good", "Loading beat recomputing") if part.speedup >= 1 else ("poor", "Loading lost to recomputing")

    def charts(self, part: KvCache) -> Iterator[Json]:
        timeline = part.timeline

        def line(name: str, values: Sequence[float | None], colour: str, scale: float = 1) -> Json:
            return line_trace(name, scaled(timeline.seconds), scaled(values, scale), colour)

        moved = [
            line("Read", timeline.read_bytes_per_second, BLUE, MIB),
            line("Written", timeline.write_bytes_per_second, ORANGE, MIB),
        ]
        for title, traces in (
            ("Blocks (MiB/s)", moved),
            ("Mean time to the first token (ms)", [line("Mean", timeline.first_token_seconds, PURPLE, 1e3)]),
            ("Served (requests/s)", [line("Requests", timeline.requests_per_second, GREEN)]),
            ("Blocks hit (%)", [line("Hit", timeline.hit_percent, GREEN)]),
        ):
            yield from chart(title, traces, "Seconds of serving")
        yield from histogram_chart("Time to the first token", part.first_token_histogram, PURPLE)
        yield from histogram_chart("Time to load a prefix", part.load_histogram, BLUE)
        if part.speedup is not None:
            bars = {
                "type": "bar",
                "x": ["Loading them", "Recomputing them"],
                "y": scaled([part.loading_seconds, part.recompute_seconds]),
                "text": [format_seconds(part.loading_seconds), format_seconds(part.recompute_seconds)],
                "marker": {"color": [BLUE, GREY]},
            }
            yield from chart("The cached prefixes of all requests (s)", [bars], NAMES_AXIS)
