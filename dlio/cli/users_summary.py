"""The answer of `dlio capacity` for a KV cache, as it is printed."""

from pathlib import Path

from dlio.cli.text import columns
from dlio.report.tables import grid
from dlio.results.models.users import UsersResult, UsersTrial
from dlio.study.capacity.users.driver import LONG_TRIAL_FACTOR
from dlio.units import format_rate, format_seconds, plural


def _row(trial: UsersTrial) -> list[str]:
    return [
        f"{trial.users:,}",
        format_seconds(trial.first_token_p99_seconds or 0),
        f"{trial.requests:,}",
        f"{trial.hit_percent or 0:.1f}%",
        format_rate(trial.read_bytes_per_second),
        format_rate(trial.write_bytes_per_second),
        ("kept" if trial.target_met else "missed") + (", long" if trial.long else ""),
    ]


def _capacity(result: UsersResult, users: int) -> str:
    amount = f"at least {plural(users, 'user')}" if users and result.lower_bound else plural(users, "user")
    target = format_seconds(result.workload["kv_cache"]["first_token_target"])
    text = f"{amount} with a p99 to the first token of {target} or less"
    if not users:
        return text
    if not result.confirmed:
        return f"{text}, not confirmed"
    timed = result.workload["kv_cache"]["duration"]
    return f"{text}, confirmed on {f'a run {LONG_TRIAL_FACTOR} times as long' if timed else 'a second run'}"


def summary(result: UsersResult, written: Path | None) -> str:
    if not result.trials:
        return ""
    heading = ["Users", "First token p99", "Requests", "Hits", "Read", "Written", "Target"]
    trials = sorted(result.trials, key=lambda trial: trial.users)
    rows = []
    if result.users is not None:
        read = format_rate(result.read_bytes_per_second)
        written_rate = format_rate(result.write_bytes_per_second)
        rows += [
            ("Capacity", _capacity(result, result.users)),
            ("Bandwidth", f"{read} read, {written_rate} written"),
            ("Bound", f"{result.bound or 'unknown'}. {result.text}"),
        ]
    if written:
        rows.append(("Result", str(written)))
    return "\n".join(grid([heading, *map(_row, trials)], range(6))) + (f"\n\n{columns(rows)}" if rows else "")
