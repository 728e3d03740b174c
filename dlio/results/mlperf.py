"""MLPerf Storage's rule for the smallest dataset that a run may use."""

import math

from dlio.results.models.run import SizeRule
from dlio.units import format_bytes, plural
from dlio.workload.loader_settings import LoaderSettings

LEAST_STEPS = 500  # in an epoch
TIMES_THE_MEMORY = 5  # of all the hosts, so that their caches cannot hold much of it


def size_rule(settings: LoaderSettings, ranks: int, memory_bytes: int, samples: int, files: int) -> SizeRule:
    """Hold a dataset, whose sample size is known, against the rule. `memory_bytes` is that of all the hosts."""
    for_steps = LEAST_STEPS * settings.reader.batch_size * ranks * settings.train.accelerators_per_rank
    for_memory = math.ceil(TIMES_THE_MEMORY * memory_bytes / (settings.dataset.record_length_bytes or 1))
    least = max(for_steps, for_memory)
    return SizeRule(
        memory_bytes=memory_bytes,
        least_samples=least,
        least_files=-(-least * files // samples),
        set_by="steps" if for_steps >= for_memory else "memory",
        too_small=samples < least,
    )


def reason_of(rule: SizeRule) -> str:
    if rule.set_by == "steps":
        return f"{LEAST_STEPS} steps an epoch"
    return f"{TIMES_THE_MEMORY} times the hosts' {format_bytes(rule.memory_bytes)} of memory"


def too_small(rule: SizeRule | None, samples: int) -> list[str]:
    """Return the warning for a dataset that breaks the rule."""
    if not rule or not rule.too_small:
        return []
    return [
        f"This is a trial, too small for MLPerf Storage: it has {plural(samples, 'sample')}, and {reason_of(rule)} "
        f"takes {rule.least_samples:,}. `dlio plan --hosts N --host-memory SIZE` gives a run that is large enough."
    ]
