"""One run's profilers: started before the first work that is traced, and finished once the result is known."""

import os
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from dlio._native.paths import Paths
from dlio.cluster import Cluster
from dlio.errors import DlioError, failed
from dlio.meters.trace import Trace
from dlio.phases.darshan import Darshan, absence
from dlio.phases.locations import data_backend
from dlio.results.models.run import RunResult
from dlio.results.models.timeline import ProfilerOutput
from dlio.results.tensorboard import write_scalars
from dlio.storage.options import ReadOptions
from dlio.workload import Workload
from dlio.workload.keys.profiling import disks, wants


def _new_folder(logdir: str) -> str:
    """Make a folder that no other run has, even one that starts in the same microsecond, and return its name."""
    try:
        os.makedirs(logdir, exist_ok=True)
        while True:
            name = datetime.now().strftime("%Y%m%d-%H%M%S-%f")
            with suppress(FileExistsError):
                os.mkdir(os.path.join(logdir, name))
                return name
    except OSError as error:
        raise failed("create", logdir, error) from None


def _blind_spot(workload: Workload) -> str | None:
    """Return a warning if the reads do not go through the C library's calls in the ranks' own processes."""
    reader = workload.reader
    dataset = workload.dataset
    hidden = data_backend(workload).read_engine_class(ReadOptions.of(workload.loader_settings)).hidden_calls
    if reader.use_framework_loader and reader.access == "indexed":
        hidden = "the reads of a DataLoader's workers"
    elif reader.use_framework_loader and dataset.format == "npy" and dataset.num_samples_per_file != 1:
        hidden = "reads from a memory map"
    return hidden and f"Darshan cannot see {hidden}, so it counts too little."


class Profilers:
    """Every rank makes one, and makes the same calls. `section` is the result's `profile`."""

    def __init__(self, workload: Workload, cluster: Cluster) -> None:
        self._cluster = cluster
        self.folder = Path(workload.profiling.logdir, cluster.first(lambda: _new_folder(workload.profiling.logdir)))
        self.trace = Trace(self.folder / f"trace-rank{cluster.rank}.json", cluster)
        self.section = ProfilerOutput(folder=str(self.folder))
        self._darshan: Darshan | None = None

    def watch_reads(self, workload: Workload, paths: Paths, evaluation_files: int) -> list[str]:
        """Start Darshan, if it is asked for. Return warnings of what the profilers will not see."""
        absent = (name for name in disks(workload) if not os.path.exists(f"/sys/class/block/{name}"))
        warnings = [f"profiling.iostat_devices names {name}, which is no disk of this host." for name in absent]
        if workload.reader.use_framework_loader:
            warnings.append("The trace has no opens, reads or decoding: reader.use_framework_loader hides them.")
        if wants(workload, "darshan"):
            if not (warning := absence(self._cluster)):
                self._darshan = Darshan(self.folder, self._cluster, paths, evaluation_files, _blind_spot(workload))
                warning = self._darshan.blind_spot
            warnings += filter(None, [warning])
        return warnings

    def finish_trace(self, warnings: list[str]) -> ProfilerOutput:
        """Join the ranks' traces, once they are closed. Here and in `finish`, what goes wrong is only a warning."""
        cluster = self._cluster
        trace = self.trace
        section = self.section
        failures, clock_errors = zip(*cluster.gather((trace.failure, trace.clock_error_seconds)), strict=True)
        warnings += [failure for failure in failures if failure][:1]
        section.trace = str(self.folder / "trace-rank0.json")
        section.clock_error_seconds = max(clock_errors)
        if cluster.size > 1:
            from dlio.meters.trace_merge import join

            whole = self.folder / "trace.json.gz"
            own_warning = join(trace.path, whole, cluster)
            if warning := cluster.first(lambda: own_warning):
                warnings.append(warning)
            else:
                section.trace = str(whole)
        return section

    def finish(self, result: RunResult) -> None:
        """Complete a result's `profile`, after a failure too."""
        cluster = self._cluster
        if all(cluster.gather(bool(self._darshan))) and self._darshan:
            self.section.darshan, doubts = self._darshan.finish(result.io.bytes_read if result.io else None)
            result.warnings += doubts
        result.profile = self.finish_trace(result.warnings)
        result.profile.scalars, warning = cluster.first(lambda: self._scalars(result))
        if warning:
            result.warnings.append(warning)

    def _scalars(self, result: RunResult) -> tuple[str | None, str | None]:
        """Return the path of TensorBoard's events, or else a warning."""
        try:
            return str(write_scalars(self.folder, result)) if result.timeline else None, None
        except DlioError as error:
            return None, f"There are no scalars for TensorBoard: {error}"
