"""Sets up what follows a run as it goes: the live file, Prometheus, and the history that shows a steady rate."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager

from dlio.meters.history import History
from dlio.meters.intervals import EachSecond, Interval
from dlio.meters.live_file import LiveFile
from dlio.meters.progress import log
from dlio.meters.ticker import Listener, Ticker
from dlio.phases.base import RunContext
from dlio.workload.keys.run import following_keys

_FEWEST_TICKS = 64  # in a run of known length, if that takes no more than this many a second:
_MOST_TICKS_A_SECOND = 20
_TICKS_A_SECOND_WITH_CUES = 10  # The other ranks learn from a tick that it is time to stop.


def _ticks_a_second(run: RunContext) -> int:
    seconds = run.timer.seconds
    ticks = min(math.ceil(_FEWEST_TICKS / seconds), _MOST_TICKS_A_SECOND) if seconds else 1
    return max(ticks, _TICKS_A_SECOND_WITH_CUES) if run.timer.cues else ticks


def _listeners(run: RunContext, history: History, stack: ExitStack) -> list[Listener]:
    """Open the outputs, on rank 0."""
    output = run.workload.output
    monitor = run.workload.monitor
    of_ticks: list[Listener] = [history]
    of_intervals: list[Callable[[Interval], None]] = []
    if monitor.prometheus_port is not None:
        from dlio.meters.prometheus import PrometheusServer

        address = monitor.prometheus_address or "127.0.0.1"
        server = PrometheusServer(address, monitor.prometheus_port, output.labels)
        stack.enter_context(closing(server))
        of_ticks.append(server.note_tick)
        of_intervals.append(server.note_interval)
        log.info("Prometheus can scrape %s.", server.url)
    if output.live_path:
        live = LiveFile(output.live_path)
        stack.callback(lambda: run.warnings.extend(filter(None, [live.failure])))
        stack.enter_context(closing(live))
        of_intervals.append(live.add)
        log.info("A row for each second goes to %s.", live.path)
    each_second = EachSecond(of_intervals)
    run.progress.show_rates(each_second.describe)
    return [*of_ticks, each_second]


@contextmanager
def following(run: RunContext, history: History) -> Iterator[None]:
    """Tick from when the run's timer starts until the block ends. Every rank calls this."""
    cluster = run.cluster
    with ExitStack() as stack:
        listeners = _listeners(run, history, stack) if cluster.rank == 0 else []
        ticker = Ticker(run.tally, cluster, _ticks_a_second(run), listeners, following_keys(run.workload)[0])
        run.timer.on_start.append(ticker.start)
        if cues := run.timer.cues:
            ticker.raises_flag = cues.is_told_to_stop
            run.timer.is_told_to_stop = lambda: ticker.flag_is_raised
        try:
            yield
        except BaseException as error:
            cluster.fail(error)  # The last tick needs the other ranks, which may not know yet.
            ticker.close(failed=True)
            raise
        ticker.close(failed=False)
