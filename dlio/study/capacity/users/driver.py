"""A whole search for the most users: the checks, the trials, and the answer in `capacity.json`."""

from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path

from dlio.cluster import Cluster
from dlio.cluster.single_process import FatalHandler
from dlio.errors import NoRoomError, UsageError
from dlio.meters.progress import Progress
from dlio.phases.base import RunContext
from dlio.phases.failures import run_and_report
from dlio.phases.kv_cache.demand import filled_in
from dlio.phases.kv_cache.phase import KvCachePhase
from dlio.phases.kv_cache.trace import read_trace
from dlio.phases.locations import store_rules, used_mounts, with_endpoints
from dlio.results.models.run import RunResult
from dlio.results.models.users import UsersResult, UsersTrial
from dlio.results.output import logging_to_file
from dlio.results.system import describe_system
from dlio.runner import follow_trial
from dlio.storage.file_system.folders import check_writable
from dlio.study.capacity.output import write_capacity
from dlio.study.capacity.users.search import Answer, TrialOutcome, search
from dlio.units import format_seconds, plural
from dlio.workload import Workload
from dlio.workload.keys import changed, completed, with_defaults
from dlio.workload.keys.kv_cache import MOST_USERS
from dlio.workload.unused_keys import unused_in_any_run, unused_without_training

LONG_TRIAL_FACTOR = 3
_EASY_SHARE = 0.1  # A trial was easy if loading took under this share of what the prefill leaves of the target.
_NOT_IN_TRIALS = (
    "workflow.generate_data",
    "workflow.checkpoint",
    "workflow.model_load",
    "workflow.profiling",
    "kv_cache.keep_files",
    "train.duration",
    "train.between_epochs",
    "monitor.frequency",
    "monitor.prometheus_port",
    "phases",
)


def _check_answerable(workload: Workload) -> None:
    keys = workload.kv_cache
    if workload.workflow.train:
        raise UsageError("capacity finds accelerators or users. Set workflow.train or workflow.kv_cache to false.")
    if not keys.first_token_target:
        raise UsageError(
            "capacity finds the most users that keep kv_cache.first_token_target, which is unset. "
            "Set it to the seconds that the p99 of the time to the first token may take."
        )
    if keys.is_paced:
        raise UsageError(
            "a trace at its own times has no users to vary. Set kv_cache.speed=0 to find the most requests in flight, "
            "or sweep over kv_cache.speed."
        )


class UsersSearch:
    """One search, on every rank. After `execute`, even if that raises, it may have a `result`."""

    def __init__(self, workload: Workload, cluster: Cluster, progress: Progress) -> None:
        self._workload = workload
        self._cluster = cluster
        self._progress = progress
        self._so_far = UsersResult(
            started=datetime.now(UTC).isoformat(timespec="seconds"), ranks=cluster.size, hosts=len(set(cluster.hosts))
        )
        self._refusals: dict[int, str] = {}  # why there was no room for so many users
        self.result: UsersResult | None = None
        self.written: Path | None = None

    def _prepare(self) -> None:
        """Check the workload, and make it that of the trials."""
        workload = self._workload
        warnings = self._so_far.warnings
        _check_answerable(workload)
        self._cluster.first(lambda: check_writable(workload.output.folder, "output.folder"))
        if unused := changed(workload, *_NOT_IN_TRIALS):
            warnings.append(f"Trials only serve requests, so these have no effect: {', '.join(unused)}.")
        workload = with_defaults(workload, *_NOT_IN_TRIALS)
        warnings += unused_in_any_run(workload) + unused_without_training(workload, store_rules(workload))
        self._progress.warn(warnings)
        keys = filled_in(workload, self._cluster.size)
        has_conversations = keys.pattern == "blocks" and not keys.trace
        self._workload = completed(workload, {"kv_cache": keys, "kv_cache.warm_start": has_conversations})
        self._so_far.system = describe_system(self._cluster, *used_mounts(workload))

    def _served(self, users: int, *, long: bool) -> RunResult | None:
        """Return a run's result, or None if there is no room for it."""
        cluster = self._cluster
        duration = self._workload.kv_cache.duration
        keys = {
            "kv_cache.users": users,
            "kv_cache.duration": duration and duration * (LONG_TRIAL_FACTOR if long else 1),
        }
        run = RunContext(completed(self._workload, keys), cluster, self._progress)
        phase = KvCachePhase(run)
        try:
            phase.check()
        except NoRoomError as refusal:  # Every rank has raised it.
            if not self._so_far.trials:
                raise
            self._refusals[users] = str(refusal)
            return None
        with run.stack:
            follow_trial(run)
            phase.work()
        ranks = cluster.gather_to_first(phase.stats())

        def result_of() -> RunResult:
            result = RunResult(
                started="", workload={}, ranks=cluster.size, hosts=0, accelerators=0, warnings=run.warnings
            )
            phase.report(result, ranks)
            return result

        return cluster.first(result_of)

    def _attempt(self, users: int, *, long: bool) -> TrialOutcome:
        result = self._served(users, long=long)
        if result and result.kv_cache and result.kv_cache.suspended_seconds and not result.kv_cache.target_met:
            self._so_far.warnings.append(f"A trial of {plural(users, 'user')} was taken again: dlio had been stopped.")
            result = self._served(users, long=long)
        if not result:
            return TrialOutcome.IMPOSSIBLE
        section = result.kv_cache
        assert section
        trial = section.extended(
            UsersTrial,
            long=long,
            target_met=section.target_met is not False,
            first_token_p99_seconds=section.first_token_seconds.p99,
            prefill_p99_seconds=section.prefill_seconds.p99,
            bound=result.verdict.bound,
            text=result.verdict.text,
            warnings=result.warnings,
        )
        self._so_far.trials.append(trial)
        p99 = format_seconds(trial.first_token_p99_seconds or 0)
        if self._cluster.rank == 0:
            self._progress.tell(f"With {plural(users, 'user')}, the p99 to the first token was {p99}.")
        left_seconds = (self._workload.kv_cache.first_token_target or 0) - (trial.prefill_p99_seconds or 0)
        if not trial.target_met:
            return TrialOutcome.HOPELESS if left_seconds < 0 and not trial.blocks_evicted else TrialOutcome.MISSED
        return (
            TrialOutcome.EASILY_MET
            if (section.load_seconds.p99 or 0) < _EASY_SHARE * left_seconds
            else TrialOutcome.MET
        )

    def _last_trial(self, users: int | None) -> UsersTrial | None:
        return next((trial for trial in reversed(self._so_far.trials) if trial.users == users), None)

    def _conclude(self, answer: Answer) -> None:
        result = self._so_far
        missed = self._last_trial(answer.too_many)
        if missed:
            result.bound = missed.bound
            result.text = f"With {plural(missed.users, 'user')}: {missed.text}"
        elif answer.too_many:
            result.bound = "space"
            result.text = f"For {plural(answer.too_many, 'user')} there is {self._refusals[answer.too_many]}"
        else:
            result.bound = "requests"
            result.text = (
                "No more can be tried: that is all of the trace's requests at once, or the most users of a run."
            )
        deciding = self._last_trial(answer.users) or missed
        assert deciding
        result.users = answer.users
        result.confirmed = answer.confirmed
        result.lower_bound = result.bound != "storage"
        result.read_bytes_per_second = deciding.read_bytes_per_second
        result.write_bytes_per_second = deciding.write_bytes_per_second
        result.warnings += deciding.warnings
        if answer.users and not answer.confirmed:
            why = "there was no room for a long trial" if answer.users in self._refusals else "long trials kept missing"
            result.warnings.append(f"The answer is not confirmed: {why}.")

    def _work(self) -> None:
        self._prepare()
        keys = self._workload.kv_cache
        with ExitStack() as stack:
            if self._workload.output.log_file and self._cluster.rank == 0:
                stack.enter_context(logging_to_file(self._workload.output))
            most = MOST_USERS
            if path := keys.trace:
                most = min(most, self._cluster.first(lambda: len(read_trace(path, self._cluster.check))))
            self._conclude(search(self._attempt, keys.users or 1, most))

    def _report(self, error: BaseException | None) -> None:
        result = self._so_far
        result.end_with(error)
        result.workload = with_endpoints(self._workload).to_json()
        self.result = result
        if self._cluster.rank == 0:
            self.written = write_capacity(self._workload.output.folder, result)

    def execute(self, on_fatal: FatalHandler | None = None) -> UsersResult:
        """Search and write the result. A failure or an interrupt leaves the trials so far."""
        run_and_report(self._workload, self._cluster, self._work, self._report, self._report, on_fatal, {})
        assert self.result
        return self.result
