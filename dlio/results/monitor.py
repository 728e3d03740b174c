"""One host's entry in the result's `monitor`."""

from dlio.meters.monitor import Monitor
from dlio.results.models.system import GpuMonitor, HostMonitor


def host_monitor(monitor: Monitor, host: str) -> HostMonitor | None:
    """Return what a closed monitor has sampled, or None on a rank that does not sample."""
    if not monitor.is_sampling:
        return None
    section = HostMonitor(host=host, started=monitor.started, samples_per_point=monitor.series.samples_per_point)
    gpus = [GpuMonitor() for _ in range(monitor.gpu_count or 0)]
    for name, values in monitor.series.columns().items():
        gpu, _, figure = name.rpartition(".")
        setattr(gpus[int(gpu)] if gpu else section, figure, values)
    section.gpus = None if monitor.gpu_count is None else gpus
    return section
