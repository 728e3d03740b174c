"""Times that vary. Each is held as a mean, a standard deviation and a distribution, however it was written."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dlio.errors import UsageError
from dlio.workload.keys import UnusedKeyRule, value_of
from dlio.workload.section import Section
from dlio.workload.values import in_seconds

TIMES = ("train.computation_time", "evaluation.eval_time", "reader.preprocess_time")
_PARAMETERS = {
    "normal": ("mean", "stdev"),
    "uniform": ("min", "max"),
    "gamma": ("shape", "scale"),
    "exponential": ("scale",),
    "poisson": ("lam",),
}
PART_KEYS = {f"{time}.{part}" for time in TIMES for parts in _PARAMETERS.values() for part in ("type", *parts)}
_SET_BY_THE_MEAN = ("exponential", "poisson")


class TimeDistribution(NamedTuple):
    mean: float
    stdev: float
    distribution: str
    shape: tuple[float, ...] = ()

    @classmethod
    def of(cls, settings: Section, time: str) -> "TimeDistribution":
        mean, stdev, distribution = (value_of(settings, time + suffix) for suffix in ("", "_stdev", "_distribution"))
        shape = value_of(settings, f"{time}_shape") if time == TIMES[0] else ()
        return cls(mean, stdev, "normal" if shape else distribution, shape)

    @property
    def varies(self) -> bool:
        return bool(self.mean and (self.stdev or self.distribution in _SET_BY_THE_MEAN))

    def drawn_mean(self) -> float:
        """Return the mean of the times as they are drawn, which is more than `mean` where some would fall below 0."""
        can_be_negative = self.varies and self.distribution in ("normal", "uniform") and self.mean < 4 * self.stdev
        return float(self.draw(0, 1 << 18).mean()) if can_be_negative else self.mean

    def draw(self, key: int, count: int) -> NDArray[np.float64]:
        """Return so many times, none below 0, of one that `varies`."""
        mean, stdev, distribution, shape = self
        random = np.random.default_rng(key)
        times: NDArray[np.float64]
        if shape:  # each is drawn once before any is drawn again, so that a short run has the mean too
            spread = (np.array(shape) - np.mean(shape)) / (np.std(shape) if len(set(shape)) > 1 else np.inf)
            rounds = np.tile(mean + stdev * spread, (-(-count // len(shape)), 1))
            times = random.permuted(rounds, axis=1).reshape(-1)[:count]
        elif distribution == "uniform":
            times = random.uniform(mean - math.sqrt(3) * stdev, mean + math.sqrt(3) * stdev, count)
        elif distribution == "gamma":
            times = random.gamma((mean / stdev) ** 2, stdev**2 / mean, count)
        elif distribution == "exponential":
            times = random.exponential(mean, count)
        elif distribution == "poisson":
            times = random.poisson(mean, count).astype(np.float64)
        else:
            times = random.normal(mean, stdev, count)
        return times.clip(0)


def unused_key_rules(settings: Section, time: str) -> list[UnusedKeyRule]:
    timing = TimeDistribution.of(settings, time)
    stdev = f"{time}_stdev"
    distribution = f"{time}_distribution"
    shape = (f"{time}_shape",) * bool(timing.shape)
    return [
        (not timing.mean, (stdev, distribution, *shape), f"{time} is 0"),
        (bool(shape), (distribution,), f"{time}_shape is set"),
        (timing.distribution in _SET_BY_THE_MEAN, (stdev,), "the mean of this distribution decides it"),
        (not timing.varies, (distribution, *shape), f"{stdev} is 0"),
    ]


def override(values: dict[str, Any], layer: Mapping[str, Any]) -> None:
    """Apply `layer`. A plain time replaces a distribution, and a new type the parameters that it has no use for."""
    for time in TIMES:
        for key in _replaced_keys(time, layer):
            values.pop(key, None)
    values.update(layer)


def _replaced_keys(time: str, layer: Mapping[str, Any]) -> set[str]:
    """Return the keys of earlier layers that `layer` replaces, although it spells them in another way."""
    parts = {key for key in PART_KEYS if key.startswith(f"{time}.")}
    kind = _kind(layer.get(f"{time}.type"))
    replaced = set()
    if time in layer:
        replaced |= parts
    if f"{time}.type" in layer:
        replaced |= parts - {f"{time}.{name}" for name in _PARAMETERS.get(kind, ())}
        replaced.add(f"{time}_distribution")
    if kind != "normal" or (parts & layer.keys()) - {f"{time}.type", f"{time}.mean"}:
        replaced.add(f"{time}_stdev")
    return replaced


def _kind(value: Any) -> str:
    return str(value or "normal").strip().lower()


def _number(key: str, value: Any) -> float:
    try:
        number = float(value if key.endswith(".shape") and isinstance(value, str) else in_seconds(value))
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not 0 <= number <= 1e6:
        raise UsageError(f"bad value {value!r} for {key}: it should be a number from 0 to 1000000.")
    return number


def fold(values: dict[str, Any]) -> None:
    """Replace each time that is written as DLIO's distributions are, as in `{type: uniform, min: 1, max: 2}`."""
    for time in TIMES:
        parts = {key.rpartition(".")[2]: values.pop(key) for key in list(values) if key.startswith(f"{time}.")}
        parts = {name: value for name, value in parts.items() if value is not None}
        if not parts:
            continue
        kind = _kind(parts.pop("type", None))
        if kind not in _PARAMETERS:
            raise UsageError(f"bad value {kind!r} for {time}.type: it should be one of {', '.join(_PARAMETERS)}.")
        if kind == "normal":
            plain = {"mean": values.get(time), "stdev": values.get(f"{time}_stdev") or 0}
            parts = {name: value for name, value in plain.items() if value is not None} | parts
        if set(parts) != set(_PARAMETERS[kind]):
            raise UsageError(
                f"{time} is a {kind} distribution, which takes {' and '.join(_PARAMETERS[kind])}, "
                f"but it has {' and '.join(parts) or 'none'}."
            )
        first, second, *_ = *(_number(f"{time}.{name}", parts[name]) for name in _PARAMETERS[kind]), 0.0
        if kind == "uniform" and first > second:
            raise UsageError(f"{time}.min is {first:g}, which is more than {time}.max.")
        mean, stdev = {
            "uniform": ((first + second) / 2, (second - first) / math.sqrt(12)),
            "gamma": (first * second, math.sqrt(first) * second),
        }.get(kind, (first, second))
        values[time] = mean
        # Where these keys are still set, no later layer has replaced them, so they win.
        for key, value in {f"{time}_stdev": stdev, f"{time}_distribution": kind}.items():
            if values.get(key) is None:
                values[key] = value
