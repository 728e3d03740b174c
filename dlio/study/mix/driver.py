"""Runs each tenant alone, and then all at once."""

import math
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from datetime import UTC, datetime
from pathlib import Path

from dlio.atomic import write_results
from dlio.errors import DlioError, UsageError, failed
from dlio.meters.contention import SATURATED, CoreUse, busy_percent
from dlio.meters.progress import Progress
from dlio.results.models.mix import MixResult, Tenant
from dlio.storage.file_system.folders import check_writable
from dlio.study.mix import protocol
from dlio.study.mix.planning import TRIAL, PlannedTenant, check_neighbours
from dlio.study.mix.process import TenantProcess
from dlio.study.mix.slowdown import add_slowdowns
from dlio.units import format_seconds

_POLL_SECONDS = 0.01
_LEAST_OVERLAP_PERCENT = 80


def _wait(processes: Sequence[TenantProcess], is_over: Callable[[], bool]) -> None:
    """Wait for something, and raise as soon as any run has failed."""
    while True:
        is_done = is_over()
        for process in processes:
            process.check()
        if is_done:
            return
        time.sleep(_POLL_SECONDS)


class Mix:
    """After `execute`, even if that raises, it may have a `result`."""

    def __init__(self, tenants: Sequence[PlannedTenant], seconds: float, progress: Progress) -> None:
        self._planned = tenants
        self._seconds = seconds
        self._progress = progress
        self._tenants = {one.name: Tenant(name=one.name, ranks=one.launch.ranks) for one in tenants}
        self._warnings: list[str] = []
        self._folder = Path(tenants[0].workload.output.folder)
        self.result: MixResult | None = None
        self.written: Path | None = None

    def _set_up(
        self, tenants: Sequence[PlannedTenant], stage: str, processes: list[TenantProcess], stack: ExitStack
    ) -> None:
        """Start one run after another. No run is on the clock while another generates, indexes or evicts."""
        for tenant in tenants:
            process = TenantProcess(tenant.name, tenant.launch, tenant.job_for(stage, self._seconds))
            processes.append(stack.enter_context(closing(process)))
            _wait(processes, lambda: processes[-1].is_ready or processes[-1].has_exited)

    def _measure(self, tenants: Sequence[PlannedTenant], processes: Sequence[TenantProcess]) -> list[float]:
        """Return for how long each run was at work.

        A checkpoint or a load that is under way when the time is up must be finished. The tenants that can stop at any
        step go on until then, or it would be finished without neighbours.
        """
        for process in processes:
            process.send(protocol.START)
        began = time.monotonic()
        _wait(processes, lambda: time.monotonic() >= began + self._seconds or all(one.ended_at for one in processes))
        slow = [process for tenant, process in zip(tenants, processes, strict=True) if tenant.has_long_rounds]

        def stop(some: Sequence[TenantProcess]) -> None:
            for process in some:
                process.send(protocol.STOP)
            _wait(processes, lambda: all(process.ended_at for process in some))

        stop(slow)
        stop(processes)
        return [(process.ended_at or math.inf) - began for process in processes]

    def _try_set_ups(self) -> None:
        """Find what is wrong with a later tenant before the first has spent its time."""
        for tenant in self._planned[1:]:
            self._progress.tell(f"Checking that {tenant.name} can run.")
            with ExitStack() as stack:
                self._set_up([tenant], TRIAL, [], stack)

    def _run(self, tenants: Sequence[PlannedTenant], stage: str) -> None:
        processes: list[TenantProcess] = []
        try:
            with ExitStack() as stack:
                try:
                    self._set_up(tenants, stage, processes, stack)
                    cores = CoreUse.now()
                    seconds = self._measure(tenants, processes)
                    busy = busy_percent([CoreUse.now().since(cores)])
                    _wait(processes, lambda: all(process.has_exited for process in processes))
                finally:
                    for process in processes:  # All then clear up at the same time.
                        process.interrupt()
        finally:
            for process in processes:
                setattr(self._tenants[process.name], stage, process.result)
        if stage == "together":
            self._conclude(seconds, busy)

    def _conclude(self, seconds: Sequence[float], busy: float | None) -> None:
        """`seconds` is for how long each tenant ran beside the others, and `busy` the use of this host's cores then."""
        here = 0
        for tenant, own_seconds in zip(self._tenants.values(), seconds, strict=True):
            assert tenant.together
            add_slowdowns(tenant)
            tenant.overlap_percent = 100 * min(seconds) / own_seconds
            here += any(socket.gethostname() in kind["hosts"] for kind in tenant.together["system"])
            if tenant.overlap_percent < _LEAST_OVERLAP_PERCENT:
                self._warnings.append(
                    f"{tenant.name} had all its neighbours for only {tenant.overlap_percent:.0f}% of its run, so its "
                    "slowdown is too low. Choose a --duration of several checkpoints or loads, and within any trace."
                )
        if here > 1 and busy and busy >= 100 * SATURATED:
            self._warnings.append(
                f"This host's cores were {busy:.0f}% busy while the tenants ran together, so they may have slowed each "
                "other here, and not in the storage. Give them hosts of their own, with launch.launcher_args."
            )

    def _warnings_of_runs(self) -> list[str]:
        """Return each with its tenant, and with its stage unless both runs have it."""
        warnings = []
        for tenant in self._tenants.values():
            alone = tenant.alone["warnings"] if tenant.alone else []
            together = tenant.together["warnings"] if tenant.together else []
            for text in dict.fromkeys(alone + together):
                stage = "" if (text in alone) == (text in together) else ", alone" if text in alone else ", together"
                warnings.append(f"{tenant.name}{stage}: {text}")
        return warnings

    def _write(self, started: str, error: BaseException | None) -> None:
        self.result = MixResult(
            started=started,
            duration_seconds=self._seconds,
            tenants=list(self._tenants.values()),
            warnings=self._warnings + self._warnings_of_runs(),
        )
        self.result.end_with(error)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as failure:
            raise failed("create", self._folder.absolute(), failure) from None
        write_results(self._folder, {"mix": self.result.to_json()})
        self.written = self._folder / "mix.json"

    def execute(self) -> None:
        """Do all runs, and write `mix.json`. After a failure or an interrupt, that has the runs so far."""
        started = datetime.now(UTC).isoformat(timespec="seconds")
        check_writable(str(self._folder), "output.folder")
        self._warnings += check_neighbours(self._planned)
        self._progress.warn(self._warnings)
        length = format_seconds(self._seconds)
        try:
            self._try_set_ups()
            for tenant in self._planned:
                self._progress.tell(f"Running {tenant.name} alone for {length}.")
                self._run([tenant], "alone")
            self._progress.tell(f"Running all together for {length}.")
            self._run(self._planned, "together")
        except BaseException as error:
            if not isinstance(error, UsageError) or any(tenant.alone for tenant in self._tenants.values()):
                with suppress(DlioError):  # The first failure is the one to raise.
                    self._write(started, error)
            raise
        self._write(started, None)
