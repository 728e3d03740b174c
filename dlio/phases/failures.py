"""Makes sure that work on all ranks leaves a report, however it ends."""

from collections.abc import Callable, Mapping
from contextlib import suppress

from dlio.cluster import Cluster
from dlio.cluster.single_process import FatalHandler
from dlio.errors import DlioError, UsageError
from dlio.phases.locations import watching_all
from dlio.workload import Workload


def run_and_report(
    workload: Workload,
    cluster: Cluster,
    work: Callable[[], None],
    report: Callable[[BaseException | None], None],
    report_alone: Callable[[BaseException], None],
    on_fatal: FatalHandler | None,
    other_folders: Mapping[str, str],
) -> None:
    """Work and report. A failure or an interrupt is reported too, unless the workload is wrong.

    With `on_fatal`, a failure that leaves a rank stuck is reported by one rank alone, which then calls `on_fatal`
    and ends the processes.
    """

    def give_up(error: BaseException) -> None:
        assert on_fatal
        with suppress(DlioError):
            report_alone(error)
        on_fatal(error)

    with watching_all(workload, cluster, other_folders, ends_process=bool(on_fatal)):
        try:
            with cluster.guarded(workload.storage.stall_timeout, on_fatal and give_up):
                work()
        except UsageError:
            raise
        except BaseException as error:
            with suppress(DlioError):  # The first failure is the one to raise.
                report(error)
            raise
        report(None)
