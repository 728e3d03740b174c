"""Whose doing it was that steps waited for a loader whose requests cannot be seen. Its CPU time has to tell."""

from dlio.meters.contention import SATURATED
from dlio.resources import core_quota, usable_cores
from dlio.results.models.run import Bound
from dlio.results.verdict.cpu import own_use, spun_seconds, starved_readers
from dlio.results.verdict.evidence import NEARLY_ALL_PERCENT, Evidence, LoaderCpu
from dlio.results.verdict.wording import holes, past_the_cache, waited
from dlio.units import plural

_BUSY = 0.6  # A loader that wanted a core for this share of the time that it needed is bound by the client.


def blame_framework(run: Evidence) -> tuple[Bound, str]:
    """Judge tf.data or a DataLoader, whose number of readers is known."""
    reader = run.settings.reader
    ranks = run.ranks
    seconds = run.time.seconds
    wait = waited(run)
    cores = max((rank.cpu_seconds or 0) - spun_seconds(run, rank) for rank in ranks) / seconds
    readers = run.readers_a_rank
    if reader.access == "stream" and run.settings.dataset.format != "tfrecord":
        readers = 1  # The generators share one interpreter.
    compare = "Compare with reader.use_framework_loader=false, which times each request."
    name = "tf.data" if reader.access == "stream" else "the DataLoader"
    used = f"{name} used {cores:.1f} cores for {plural(readers, 'reader')}"
    if cores >= readers / 2 or own_use(run, but_spinning=True)[0] >= SATURATED:
        return "client", f"{wait}, and {used}, so its own work is the limit. {compare}"
    if reader.preprocess_time * run.train.samples / len(ranks) / (reader.computation_threads or readers) > seconds / 2:
        return "client", f"{wait}, mostly for reader.preprocess_time. Try more threads."
    if (run.io.cached_percent or 0) >= NEARLY_ALL_PERCENT:
        return "client", f"{wait}, though the data came from memory. {past_the_cache(run)}"
    if cause := holes(run.io) or starved_readers(run):
        return "client", f"{wait}. {cause}"
    return "storage", f"{wait}, and {used}, so they mostly waited: for the storage, or to start. {compare}"


def own_work(run: Evidence, cpu: LoaderCpu) -> str | None:
    """Finish the sentence on the wait, if a stressed loader computed through it or waited for a core."""
    stall = run.time.stall_seconds
    usage = cpu.usage
    if cpu.in_stalls_seconds > stall / 2:
        return (
            f"and for {min(cpu.in_stalls_seconds / stall, 1):.0%} of that the loader computed on the "
            "steps' own thread. Move that work to workers that run ahead, or make it cheaper."
        )
    core_wait = max(0, usage.own_core_wait_seconds - run.time.late_seconds)
    if cpu.process_in_stalls_seconds + core_wait > stall / 2 and not usage.workers:
        return "while the loader's threads computed or waited for a core. Let more run ahead, or do less a sample."
    cores = min(usable_cores(), core_quota())
    if cpu.seconds >= SATURATED * cores * run.time.seconds:
        return f"and the loader kept all of its cores ({cores:g}) busy. Use more, or do less a sample."
    # A worker and this process hand each batch over, and one often waits while the other computes.
    wanted = max(0, usage.own_cpu_seconds - cpu.in_steps_seconds) + core_wait + usage.busiest_worker_seconds
    needed = max(run.time.loading_seconds, stall)
    if wanted >= _BUSY * needed:
        return (
            f"and the loader had or wanted a core for {min(wanted / needed, 1):.0%} of the time that it needed. "
            "Try more workers, if there are idle cores for them, or do less for each sample."
        )
    return None


def blame_stressed_loader(run: Evidence, cpu: LoaderCpu) -> tuple[Bound, str]:
    """Judge a loader of which nothing is known but its processes."""
    if cause := own_work(run, cpu):
        return "client", f"{waited(run)}, {cause}"
    return "storage", (
        f"{waited(run)}, and the loader used only {cpu.seconds / run.time.seconds:.0%} of a core. So it was waiting "
        "too: for its storage, unless it sleeps or waits for something else. Try more workers or more reads at once."
    )
