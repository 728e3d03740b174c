"""The phase that loads a model, after generating one if its folder has none."""

from collections.abc import Sequence
from contextlib import closing
from time import perf_counter

from dlio.errors import DlioError, UsageError
from dlio.meters.model_load import LoadStats
from dlio.meters.progress import log
from dlio.phases.base import Phase, RunContext
from dlio.phases.long_progress import progress_of_rounds
from dlio.phases.model_load.checks import check_memory, expected_model, wanted_model
from dlio.phases.model_load.destination import CudaDestination, Destination
from dlio.phases.model_load.discovery import StoredModel
from dlio.phases.model_load.folder import FolderState, ModelFolder
from dlio.phases.model_load.generation import Generation, check_room
from dlio.phases.model_load.loader import Loader
from dlio.phases.model_load.patterns import staging
from dlio.phases.model_load.settings import check_keys, check_store, suits_odirect, why_ranks_do_not_fit, with_sizes
from dlio.phases.model_load.slices import Partition
from dlio.resources import available_memory_bytes
from dlio.results.model_load import ModelDescription, load_section, load_warnings
from dlio.results.models.generate import Generate
from dlio.results.models.run import RunResult
from dlio.results.verdict.model_load import judge_load
from dlio.storage import open_backend
from dlio.units import format_bytes, format_seconds
from dlio.workload.keys import completed


class ModelLoadPhase(Phase[LoadStats | None]):
    """Only a run that asks for this phase makes one."""

    _model: StoredModel
    _device: str
    _destination: Destination

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        place = run.workload.model_load.folder
        self._folder = ModelFolder(open_backend(place, run.workload.storage), place)
        self._workload = with_sizes(run.workload, self._folder.backend)
        self._wanted_model = wanted_model(run.workload)
        self._state = FolderState()  # of the folder that this rank sees, if it looks for its host
        self._generates = False  # whether any host's folder lacks the model
        self._description: ModelDescription | None = None
        self._loader: Loader | None = None

    def check(self) -> None:
        run = self.run
        cluster = run.cluster
        check_keys(self._workload)
        if why := why_ranks_do_not_fit(self._workload.model.parallelism, cluster.size):
            raise UsageError(why)
        check_store(self._workload, self._folder.backend)
        self._model = self._survey()
        run.warnings += self._model.warnings
        run.warnings += check_memory(self._workload, self._model, len(cluster.neighbours), available_memory_bytes())

    def _survey(self) -> StoredModel:
        """Return the model to load. Each host looks for itself, since the path may be a different folder on each."""
        cluster = self.run.cluster
        folder = self._folder
        looks = cluster.rank == 0 if folder.backend.same_on_every_host else cluster.is_host_leader
        if looks:
            with cluster.watchdog.doing(f"looking at {folder.place}"):
                self._state = folder.survey(self._wanted_model)
                if self._wanted_model and self._state.generates:
                    check_room(folder, self._wanted_model, self._state)
        self._generates = bool(cluster.sync(self._state.generates))

        def find() -> StoredModel:
            with cluster.watchdog.doing(f"reading the headers in {folder.place}") as alive:
                return expected_model(self._workload, folder, self._state, alive)

        model = cluster.first(find)
        if self._state.generates and not model.generated:
            raise UsageError(
                f"{folder.place} holds a model on {cluster.hosts[0]}, and none on {cluster.hosts[cluster.rank]}."
            )
        return model

    def prepare(self) -> None:
        cluster = self.run.cluster
        model_keys = self._workload.model
        if model_keys.device[0] == "cpu":
            self._device = "cpu"
        else:
            from dlio.compute.selection import own_device

            self._device = own_device(model_keys.device, cluster)
            weight_bytes = Partition(self._model, model_keys.parallelism).weight_bytes([cluster.rank])
            self._destination = CudaDestination(*staging(self._workload), self._device, weight_bytes)

    def _generate(self) -> float:
        run = self.run
        assert self._wanted_model
        began = perf_counter()
        limit = run.workload.storage.write_bandwidth_limit or 0
        generation = Generation(self._folder, self._wanted_model, run.cluster, limit)
        generation.run(needed_here=self._state.generates, progress=run.progress, trace=run.trace())
        seconds = perf_counter() - began
        if run.cluster.rank == 0:
            size = format_bytes(self._wanted_model.size)
            log.info("Generated a model of %s in %s, in %s.", size, self._folder.place, format_seconds(seconds))
        return seconds

    def only_generate(self) -> Generate:
        """Do what `dlio generate` asks for, in place of all other calls. Any number of ranks may."""
        with closing(self._folder.backend):
            model = self._survey()
            if not model.generated:
                raise UsageError(f"{self._folder.place} holds a model that dlio did not make. Choose an empty folder.")
            seconds = self._generate() if self._generates else None
        if seconds is None and self.run.cluster.rank == 0:
            log.info("Reusing the model in %s.", self._folder.place)
        return Generate(
            folder=self._folder.place,
            files=len(model.paths),
            samples=0,
            bytes=sum(model.sizes),
            reused=seconds is None,
            seconds=seconds,
        )

    def _hold_lease(self) -> None:
        """Keep other runs from replacing a generated model while this one reads it."""
        leases = self._folder.leases()
        self.run.stack.callback(leases.release)
        try:
            with self.run.cluster.watchdog.doing(f"preparing to read {self._folder.place}"):
                leases.take()
        except DlioError as error:  # Loading needs no right to write.
            log.info("Other runs cannot tell that %s is being read: %s", self._folder.place, error)

    def _settle_keys(self) -> None:
        """Choose O_DIRECT, which can be tried only on a file that exists, and record the keys for the result."""
        run = self.run
        if self._workload.model_load.odirect is None:
            with run.cluster.watchdog.doing(f"looking at {self._folder.place}"):
                suits = suits_odirect(self._workload, self._folder.backend, self._model.paths[0])
            self._workload = completed(self._workload, {"model_load.odirect": not run.cluster.sync(not suits)})
        run.resolved = completed(run.resolved, {"model_load": self._workload.model_load})

    def work(self) -> None:
        run = self.run
        backend = run.stack.enter_context(closing(self._folder.backend))
        model = self._model
        generate_seconds = self._generate() if self._generates else None
        if model.generated and run.cluster.is_host_leader:
            self._hold_lease()
        self._settle_keys()
        self._description = ModelDescription(
            folder=backend.normalised(backend.absolute(self._folder.place)),
            file_system=backend.kind(model.paths[0]),
            generated=model.generated,
            generate_seconds=generate_seconds,
            files=len(model.paths),
            tensors=model.tensors,
            model_bytes=model.tensor_bytes,
        )
        if self._device == "cpu":
            self._destination = Destination(*staging(self._workload))
        self._loader = Loader(run, backend, model, self._destination)
        repeats = self._workload.model_load.repeats
        with progress_of_rounds(run.progress, run.timer, "Loading the model", repeats, "loads") as progress:
            for _ in run.timer.rounds(repeats):
                self._loader.load_once(progress)

    def stats(self) -> LoadStats | None:
        return self._loader.stats if self._loader else None

    def report(self, result: RunResult, ranks: Sequence[LoadStats | None] | None) -> None:
        finished = [rank for rank in ranks or () if rank and rank.load_seconds.count]
        if not self._description or len(finished) < result.ranks:
            return
        workload = self._workload
        on_gpu = self._device != "cpu"
        section = load_section(self._description, workload.model_load, finished, self.run.cluster.hosts, on_gpu=on_gpu)
        result.model_load = section
        result.warnings += load_warnings(section, workload.model_load, workload.storage, finished)
        if result.status == "ok":
            result.verdict.add(judge_load(section, workload.model_load, workload.storage))
