"""The loop, and the run around it."""

import json
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from datetime import UTC, datetime
from pathlib import Path
from time import perf_counter

from dlio.atomic import write_atomically
from dlio.checkpoint.simple import FILE_BYTES, RANK_BYTES, Checkpointer, count_due, due_steps
from dlio.cluster import Cluster
from dlio.compute import make_step
from dlio.dataset.discovery import Dataset, discover, resolve_recipe
from dlio.dataset.generation import Generated, generated, writer_for
from dlio.dataset.order import dealt, delivered
from dlio.errors import DlioError, UsageError
from dlio.formats.recipe import Recipe
from dlio.metrics.progress import Progress, log
from dlio.metrics.result import Document, Facts, build_document
from dlio.metrics.tally import EpochTally, RankTally, device_bytes_read, peak_rss_bytes
from dlio.metrics.trace import Trace
from dlio.pipeline.epoch import Epoch
from dlio.pipeline.feed import Feed
from dlio.storage.folders import check_space, check_writable, file_system_type, make_folder
from dlio.units import format_seconds
from dlio.workload import Workload
from dlio.workload.schema import completed

_SHOW_SECONDS = 0.1
# Reads from these reach the kernel's count of bytes from block devices. On others it would give a false "all cached".
_COUNTED = ("ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "vfat", "exfat", "ntfs3", "tmpfs", "ramfs")


class Run:
    """One run of a workload, on every rank. After `execute`, even if that raises, `document` may hold a result."""

    def __init__(self, workload: Workload, cluster: Cluster, progress: Progress, warnings: Sequence[str] = ()) -> None:
        self._workload, self._cluster, self._progress = workload, cluster, progress
        self._facts = Facts(workload, cluster.hosts, datetime.now(UTC).isoformat(timespec="seconds"))
        self._facts.warnings += warnings
        self._tally = RankTally()
        self._step = make_step(workload, cluster.rank, cluster.check)
        self._checkpointer = Checkpointer(workload, cluster.rank, self._tally.checkpointing)
        self._trace: Trace | None = None
        self.document: Document | None = None

    def _loop(self, number: int, epoch: Epoch, tally: EpochTally) -> None:
        """Wait for a batch, take a step, wait for the other ranks."""
        take, step, sync, check = epoch.take, self._step, self._cluster.sync, self._cluster.check
        checkpoints, trace = due_steps(self._workload, number, epoch.all_steps), self._trace
        title = f"Epoch {number + 1}/{self._workload.train.epochs}"
        with self._progress.task(title, epoch.all_steps, "steps") as show:
            sync()
            began = shown = perf_counter()
            epoch.start()
            for count in range(1, epoch.all_steps + 1):
                batch = take(check) if count <= epoch.steps else None
                arrived = perf_counter()
                computed = 0.0 if batch is None else step(batch)
                stepped = perf_counter()
                sync()
                ended = perf_counter()

                tally.seconds += ended - began
                tally.stall_seconds += arrived - began
                tally.sync_seconds += ended - stepped
                if batch is None:
                    tally.empty_steps += 1
                else:
                    tally.samples += len(batch)
                    tally.compute_seconds += computed
                    tally.step_seconds.add(computed)
                    if count > 1:
                        tally.later_seconds += ended - began
                        tally.later_compute_seconds += computed
                    del batch  # its buffer may serve the next read
                if trace:
                    trace.span("wait", began, arrived)
                    trace.span("step", arrived, stepped)
                    trace.span("sync", stepped, ended)
                began = ended
                if count in checkpoints:
                    self._checkpointer.write(number, count)
                    sync()
                    began = perf_counter()
                    if trace:
                        trace.span("checkpoint", ended, began)
                if ended - shown > _SHOW_SECONDS:
                    show(count)
                    shown = ended
        take(check)  # there is no batch left, but there may be an error

    def _train(self, dataset: Dataset) -> None:
        workload, cluster, counted = dataset.workload, self._cluster, self._describe(dataset) in _COUNTED
        with closing(Feed(dataset, cluster)) as feed:
            self._facts.random_seed, self._facts.cramped = feed.random_seed, feed.sizing.cramped
            for number in range(workload.train.epochs):
                with closing(feed.epoch(number)) as epoch:
                    tally = EpochTally(epoch.reading, epoch.samples_dropped)
                    self._tally.epochs.append(tally)
                    self._tally.eviction_failures = feed.eviction_failures
                    if number == 0:
                        self._check_steps(workload, epoch.all_steps)
                    cpu, device = time.process_time(), device_bytes_read()
                    try:
                        self._loop(number, epoch, tally)
                    finally:
                        tally.cpu_seconds, after = time.process_time() - cpu, device_bytes_read()
                        if counted and device is not None and after is not None:
                            tally.device_bytes_read = after - device
                dataset.index.end_epoch(cluster)
                if cluster.rank == 0:
                    log.info("Epoch %d/%d took %s.", number + 1, workload.train.epochs, format_seconds(tally.seconds))
                log.debug("Epoch %d: %d samples, %d reads.", number + 1, tally.samples, tally.reading.reads.count)

    def _describe(self, dataset: Dataset) -> str | None:
        """Note what discovery found. Return the type of the dataset's file system."""
        facts, index = self._facts, dataset.index
        file_system, size = file_system_type(index.paths[0]), int(index.file_bytes.sum())
        facts.workload = dataset.workload
        facts.dataset = {"files": len(index.paths), "samples": index.samples, "bytes": size, "file_system": file_system}
        facts.index = {"seconds": dataset.index_seconds, "bytes_read": dataset.index_bytes_read}
        facts.warnings += dataset.warnings
        log.debug("Indexed %d samples in %s.", index.samples, format_seconds(dataset.index_seconds))
        return file_system

    def _check_steps(self, workload: Workload, steps: int) -> None:
        if not steps:
            raise UsageError(
                f"reader.drop_last leaves nothing: a rank has less than one batch of {workload.reader.batch_size}. "
                "Use a smaller batch or more samples."
            )
        if not workload.workflow.checkpoint:
            return
        files = count_due(workload, steps) * self._cluster.size
        folder = workload.checkpoint.checkpoint_folder
        check_space(folder, "checkpointing", files * RANK_BYTES, files * len(FILE_BYTES))
        warning = f"No checkpoint is due in {workload.train.epochs} epochs of {steps} steps."
        if not files and warning not in self._facts.warnings:
            self._facts.warnings.append(warning)

    def _check_before_work(self) -> None:
        workload, cluster, workflow = self._workload, self._cluster, self._workload.workflow
        if not workflow.generate_data and not workflow.train:
            raise UsageError("there is nothing to do: workflow.generate_data and workflow.train are both false.")
        cluster.first(lambda: check_writable(workload.output.folder, "output.folder"))
        if workflow.train and workflow.checkpoint:
            check_writable(workload.checkpoint.checkpoint_folder, "checkpoint.checkpoint_folder")
        if workflow.train and workflow.profiling:
            check_writable(workload.profiling.logdir, "profiling.logdir")
        if workflow.generate_data:
            recipe = writer_for(Recipe.of(workload)).recipe
            files = recipe.num_files_train
            resolved, warnings = resolve_recipe(workload, recipe, cluster.size if workflow.train else 1, files)
            if workflow.train:
                most = delivered(resolved, dealt(resolved, files, recipe.num_samples_per_file, cluster.size)).max()
                self._check_steps(resolved, -(-int(most) // workload.reader.batch_size))
            else:
                self._facts.workload = resolved
                self._facts.warnings += warnings
        cluster.sync()

    def _work(self) -> None:
        workload, cluster, facts = self._workload, self._cluster, self._facts
        workflow, keep = workload.workflow, workload.dataset.keep_files
        self._check_before_work()
        with ExitStack() as stack:
            made = None
            if workflow.generate_data:
                made = stack.enter_context(
                    generated(workload, cluster, self._progress, keep=keep or not workflow.train)
                )
                facts.generated = made._asdict()
            if not workflow.train:
                return
            if not keep and (made is None or made.reused):
                facts.warnings.append(
                    "The dataset is kept: dataset.keep_files=false removes only what a run generates."
                )
            dataset = discover(workload, cluster, self._progress)
            if workflow.profiling:
                stamp = cluster.first(lambda: datetime.now().strftime("%Y%m%d-%H%M%S-%f"))
                path = Path(workload.profiling.logdir, stamp, f"trace-rank{cluster.rank}.json")
                self._trace = stack.enter_context(closing(Trace(path, cluster.rank)))
            self._train(dataset)

    def _report(self, error: BaseException | None) -> None:
        self._tally.peak_rss_bytes = peak_rss_bytes()
        with self._cluster.together():
            tallies = self._cluster.gather(self._tally)
            self.document = self._cluster.first(lambda: build_document(self._facts, tallies, error))
            if self._cluster.rank == 0:
                folder = Path(self._workload.output.folder)
                make_folder(folder)
                write_atomically(folder / "result.json", json.dumps(self.document, indent=2) + "\n", keep_earlier=True)

    def execute(self) -> Document:
        """Do the run and write its result, which a failure or an interrupt leaves too, unless the workload is wrong."""
        try:
            with self._cluster.together():
                self._work()
        except UsageError:
            raise
        except BaseException as error:
            with suppress(DlioError):  # the first failure is the one to tell
                self._report(error)
            raise
        self._report(None)
        assert self.document is not None
        return self.document


def generate(workload: Workload, cluster: Cluster, progress: Progress) -> tuple[Generated, list[str]]:
    """Generate a workload's dataset and keep it. Return what was made, and warnings."""
    with cluster.together():
        recipe = writer_for(Recipe.of(workload)).recipe
        _, warnings = resolve_recipe(completed(workload, {"workflow.train": False}), recipe, 1, recipe.num_files_train)
        with generated(workload, cluster, progress, keep=True) as made:
            return made, warnings
