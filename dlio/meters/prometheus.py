"""`monitor.prometheus_port`: serves a run's totals, and the figures of its last second, for Prometheus to scrape."""

from collections.abc import Iterator, Mapping
from itertools import accumulate

from prometheus_client import CollectorRegistry, Metric, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, InfoMetricFamily
from prometheus_client.registry import Collector

from dlio._native.histogram import Histogram
from dlio.errors import UsageError
from dlio.meters.intervals import Interval
from dlio.meters.ticker import Tick
from dlio.redaction import redact

# Powers of two, from about 1 us to 69 s. Each is an edge of dlio's own buckets, so the counts are exact.
_EDGES_SECONDS = [2**power / 1e9 for power in range(10, 37)]

# For each column of the live file, its metric and what that means.
_COUNTERS = {
    "samples": ("samples", "Samples that reached a step of training."),
    "evaluation_samples": ("evaluation_samples", "Samples that reached a step of an evaluation."),
    "requests": ("requests", "Requests that the KV cache has served."),
    "bytes_read": ("read_bytes", "Bytes read."),
    "bytes_written": ("written_bytes", "Bytes written."),
    "finished_bytes": ("finished_bytes", "Bytes of the checkpoints, restores and model loads that have ended."),
    "reads": ("reads", "Read requests."),
    "writes": ("writes", "Write requests."),
    "opens": ("opens", "Files opened."),
    "metadata_calls": ("metadata_calls", "Metadata calls other than opens."),
}
_GAUGES = {
    "samples_per_second": "Samples of training, in the last second.",
    "requests_per_second": "Requests to the KV cache, in the last second.",
    "read_bytes_per_second": "Bytes read in the last second.",
    "write_bytes_per_second": "Bytes written in the last second.",
    "read_p50_seconds": "The median time of the last second's reads.",
    "read_p99_seconds": "The 99th percentile of the last second's reads.",
    "write_p50_seconds": "The median time of the last second's writes.",
    "write_p99_seconds": "The 99th percentile of the last second's writes.",
    "first_token_p50_seconds": "The median time to the first token, in the last second.",
    "first_token_p99_seconds": "The 99th percentile of the time to the first token, in the last second.",
    "elapsed_seconds": "The time since the measured work began.",
}


def _histogram(name: str, meaning: str, times: Histogram) -> Metric:
    bins = times.bins()
    lower_edges = [0, *_EDGES_SECONDS[:-1]]
    counts = (
        sum(count for _, high, count in bins if lower < high <= upper)
        for lower, upper in zip(lower_edges, _EDGES_SECONDS, strict=True)
    )
    buckets = [(repr(edge), total) for edge, total in zip(_EDGES_SECONDS, accumulate(counts), strict=True)]
    return HistogramMetricFamily(f"dlio_{name}", meaning, [*buckets, ("+Inf", times.count)], times.total_ns / 1e9)


class PrometheusServer(Collector):
    """Listens until it is closed. A scrape shows the latest tick, and asks no rank for anything."""

    def __init__(self, address: str, port: int, labels: Mapping[str, str]) -> None:
        self._labels = {name.replace("-", "_"): text for name, text in redact(dict(labels)).items()}
        self._tick = Tick.zero()
        self._interval: Interval | None = None
        registry = CollectorRegistry()
        registry.register(self)
        try:
            self._server, self._thread = start_http_server(port, address, registry)
        except OSError as error:
            raise UsageError(
                f"cannot serve Prometheus's figures on port {port} of {address}: {error.strerror or error}. "
                "Choose another monitor.prometheus_port, or an address of this host in monitor.prometheus_address."
            ) from None
        host = f"[{address}]" if ":" in address else address
        self.url = f"http://{host}:{self._server.server_port}/metrics"

    def note_tick(self, tick: Tick) -> None:
        self._tick = tick

    def note_interval(self, interval: Interval) -> None:
        self._interval = interval

    def collect(self) -> Iterator[Metric]:
        tick = self._tick
        interval = self._interval
        yield InfoMetricFamily("dlio_run", "The run's output.labels.", self._labels)
        whole = Interval.between(Tick.zero(), tick._replace(seconds=1))  # Only its counts are used.
        for column, (name, meaning) in _COUNTERS.items():
            yield CounterMetricFamily(f"dlio_{name}", meaning, getattr(whole, column))
        totals = tick.totals.both
        yield _histogram("read_seconds", "The time of a read request.", totals.reads)
        yield _histogram("write_seconds", "The time of a write request.", totals.writes)
        yield _histogram("first_token_seconds", "The time to a request's first token.", totals.first_tokens)
        for column, meaning in _GAUGES.items():
            if interval and (value := getattr(interval, column)) is not None:
                yield GaugeMetricFamily(f"dlio_{column}", meaning, value)

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
        self._thread.join()
