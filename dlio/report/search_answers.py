"""What the page says and draws of one capacity search."""

from collections.abc import Iterator, Sequence

from dlio.documents import Json
from dlio.report.amounts import amount, setting
from dlio.report.plotting import BLUE, GREEN, GREY, MIB, ORANGE, chart, integer_axis, line_trace, scaled
from dlio.report.record import Value, number
from dlio.report.searches import Search
from dlio.results.models.capacity import CapacityResult, TrialResult, Tuning
from dlio.results.models.users import UsersResult, UsersTrial
from dlio.units import plural

_BOUNDS = {
    "storage": "Bound by the storage.",
    "client": "Bound by the client hosts, not by the storage.",
    "sync": "Bound by ranks waiting for each other, not by the storage.",
    "dataset": "Bound by the dataset's size, not by the storage.",
    "compute": "Bound by the emulated compute, not by the storage.",
    "checkpoint": "Bound by checkpoints.",
    "space": "Bound by the room for the cache, not by the storage's speed.",
    "requests": "No more could be tried. The storage was not the bound.",
}
_THROTTLES = ("storage.bandwidth_limit", "storage.write_bandwidth_limit", "storage.added_latency")


def _au_text(percent: float) -> str:
    return f"{int(percent * 10) / 10:.1f}%" if number(percent) is not None else "-"  # 89.96% must not read as 90%.


def _deciding(trials: Sequence[TrialResult] | Sequence[UsersTrial], counts: list[int]) -> list[int]:
    """Return the place of the trial that speaks for each count: its last long one, or else its last."""
    order = sorted(range(len(trials)), key=lambda place: (counts[place], trials[place].long))
    return list({counts[place]: place for place in order}.values())


def _points(name: str, x: Sequence[int], y: Sequence[float | None], colour: str) -> Json:
    return line_trace(name, x, y, colour) | {"mode": "lines+markers"}


def _target(x: Sequence[int], value: float | None) -> Json:
    return line_trace("Target", x, [value] * len(x), ORANGE, "dash") | {"mode": "lines" if x[1:] else "markers"}


def _count_axis(title: str, answer: int | None) -> tuple[Json, list[Json]]:
    """Return the axis, and the shape that marks the answer on it."""
    line = {"color": GREY, "width": 1, "dash": "dot"}
    mark = {"type": "line", "yref": "paper", "y0": 0, "y1": 1, "x0": answer, "x1": answer, "line": line}
    return integer_axis(title), [mark] if answer else []


def _accelerator_charts(result: CapacityResult, target_percent: float | None) -> Iterator[Json]:
    trials = [result.trials[at] for at in _deciding(result.trials, [one.accelerators for one in result.trials])]
    x = [trial.accelerators for trial in trials]
    axis, shapes = _count_axis("Accelerators", result.accelerators)
    au = _points("AU", x, scaled([trial.au_percent for trial in trials]), GREEN)
    yield from chart("Sustained AU (%)", [au, _target(x, target_percent)], axis, shapes=shapes)
    needed = _points("Needed", x, scaled([trial.needed_bytes_per_second for trial in trials], MIB), GREY)
    reached = _points("Reached", x, scaled([trial.reached_bytes_per_second for trial in trials], MIB), BLUE)
    yield from chart("Reading (MiB/s)", [needed, reached], axis, shapes=shapes)


def _user_charts(result: UsersResult, target_seconds: float | None) -> Iterator[Json]:
    trials = [result.trials[at] for at in _deciding(result.trials, [one.users for one in result.trials])]
    x = [trial.users for trial in trials]
    axis, shapes = _count_axis("Users", result.users)
    tail = _points("p99", x, scaled([trial.first_token_p99_seconds for trial in trials], 1e3), GREEN)
    target = _target(x, target_seconds and 1e3 * target_seconds)
    yield from chart("Time to the first token (ms)", [tail, target], axis, shapes=shapes)
    read = _points("Read", x, scaled([trial.read_bytes_per_second for trial in trials], MIB), BLUE)
    written = _points("Written", x, scaled([trial.write_bytes_per_second for trial in trials], MIB), ORANGE)
    yield from chart("Blocks (MiB/s)", [read, written], axis, shapes=shapes)


def _accelerator_row(trial: TrialResult) -> list[str]:
    return [
        f"{trial.accelerators:,}",
        _au_text(trial.au_percent),
        ("fed" if trial.fed else "not fed") + ", long" * trial.long,
        amount("bytes_per_second", trial.needed_bytes_per_second),
        amount("bytes_per_second", trial.reached_bytes_per_second),
        amount("percent", trial.cached_percent),
        amount("seconds", trial.seconds),
    ]


def _user_row(trial: UsersTrial) -> list[str]:
    return [
        f"{trial.users:,}",
        amount("seconds", trial.first_token_p99_seconds),
        ("kept" if trial.target_met else "missed") + ", long" * trial.long,
        f"{trial.requests:,}",
        amount("percent", trial.hit_percent),
        amount("bytes_per_second", trial.read_bytes_per_second),
        amount("bytes_per_second", trial.write_bytes_per_second),
        amount("seconds", trial.seconds),
    ]


def _tuned(tuning: Tuning | None) -> str:
    if not tuning or not tuning.trials:
        return ""
    if not tuning.settings:
        return "Tuning confirmed no settings."
    settings = ", ".join(
        f"{key} {'unset' if value is None else setting(key, value)}" for key, value in tuning.settings.items()
    )
    fed = plural(tuning.trials[-1].accelerators, "accelerator")
    return f"Tuning found the least settings that feed {fed}: {settings}."


def _describe(settings: dict[str, Value], phrases: dict[str, str]) -> str:
    """Fill in the phrase of each key that is set."""
    return ", ".join(phrase.format(setting(key, settings[key])) for key, phrase in phrases.items() if settings.get(key))


def _of_accelerators(result: CapacityResult, settings: dict[str, Value]) -> Json:
    share = number(settings.get("metric.au"))
    target = share and 100 * share
    rate = amount("bytes_per_second", result.reached_bytes_per_second)
    phrases = {
        "dataset.format": "{}",
        "dataset.record_length_bytes": "samples of {}",
        "reader.batch_size": "batches of {}",
        "train.computation_time": "steps of {} s",
    }
    reading = f", reading {rate}" if result.accelerators else ""
    return {
        "condition": f"with the accelerators busy {target or 0:g}% of the time or more{reading}.",
        "workload": _describe(settings, phrases),
        "curve": "AU over accelerators",
        "charts": list(_accelerator_charts(result, target)),
        "trial_columns": ["Accelerators", "AU", "Outcome", "Needed", "Reached", "From memory", "Took"],
        "trials": [_accelerator_row(trial) for trial in sorted(result.trials, key=lambda one: one.accelerators)],
        "key": "AU is the share of the time in which the accelerators compute. They are fed if it reaches the target.",
        "tuned": _tuned(result.tuning),
    }


def _of_users(result: UsersResult, settings: dict[str, Value]) -> Json:
    target = number(settings.get("kv_cache.first_token_target"))
    read = amount("bytes_per_second", result.read_bytes_per_second)
    written = amount("bytes_per_second", result.write_bytes_per_second)
    phrases = {
        "kv_cache.bytes_per_token": "KV cache of {} a token",
        "kv_cache.block_tokens": "blocks of {} tokens",
        "kv_cache.capacity_bytes": "room for {}",
    }
    moving = f", reading {read} and writing {written}" if result.users else ""
    return {
        "condition": f"with 99% of first tokens within {amount('seconds', target)}{moving}.",
        "workload": _describe(settings, phrases),
        "curve": "time to the first token over users",
        "charts": list(_user_charts(result, target)),
        "trial_columns": ["Users", "First token p99", "Target", "Requests", "Hits", "Read", "Written", "Took"],
        "trials": [_user_row(trial) for trial in sorted(result.trials, key=lambda one: one.users)],
        "key": "The p99 is the time within which 99% of the requests had their first token.",
        "tuned": "",
    }


def _cautions(search: Search) -> Iterator[str]:
    """Yield what must be read together with the answer."""
    result = search.result
    if not result.confirmed:
        yield "No long trial confirmed this."
    if isinstance(result, CapacityResult) and any(
        trial.from_memory for trial in result.trials if trial.accelerators == result.accelerators
    ):
        yield "Memory served half of the data or more, so this is not the storage's capacity."
    if throttles := [key for key in _THROTTLES if search.record.settings.get(key)]:
        yield f"The storage was slowed on purpose, by {' and '.join(throttles)}."


def answer_of(search: Search) -> Json:
    """Return the variables of one search in the template `capacity.html`."""
    result = search.result
    if isinstance(result, UsersResult):
        count = result.users
        noun = "user"
        shown = _of_users(result, search.record.settings)
    else:
        count = result.accelerators
        noun = "accelerator"
        shown = _of_accelerators(result, search.record.settings)
    shown["workload"] += f" · {plural(result.ranks, 'rank')} on {plural(result.hosts, 'host')}"
    shown["evidence"] = result.text or ""
    if count is None:
        why = "was interrupted." if result.status == "interrupted" else f"failed: {result.error}"
        return shown | {
            "mood": "bad",
            "answer": "No answer",
            "condition": f"The search {why}",
            "bound": "",
            "caution": "",
        }
    cautions = list(_cautions(search))
    if result.status != "ok":
        cautions.append(f"After the answer was found, the command ended as {result.status}: {result.error}")
    return shown | {
        "mood": "good" if count and not cautions else "poor",
        "answer": ("At least " if count and result.lower_bound else "") + plural(count, noun),
        "bound": _BOUNDS.get(str(result.bound), "The trials ran out before a bound was found."),
        "caution": " ".join(cautions),
    }
