"""A phase for dlio in one file. With `phases.listing.rounds=N`, every rank lists the dataset's folder N times."""

from time import perf_counter

from dlio.documents import Model, means
from dlio.phases.plugin import PluginPhase
from dlio.storage import open_backend
from dlio.workload.section import Section, declare


class ListingKeys(Section):
    rounds: int = declare(1, "How often each rank lists the folder.", ge=1)


class Listing(Model):
    """The phase's part of the result."""

    entries: int = means("The entries that all ranks saw.")
    seconds: float = means("The time of the slowest rank.")


class ListingPhase(PluginPhase):
    keys_class = ListingKeys
    entries = 0
    seconds = 0.0

    def work(self):
        workload = self.run.workload
        folder = workload.dataset.data_folder
        backend = open_backend(folder, workload.storage)
        self.run.stack.callback(backend.close)
        self.run.cluster.sync()
        began = perf_counter()
        for _ in range(self.keys.rounds):
            self.run.cluster.check()
            self.entries += sum(1 for _ in backend.entries(folder))
            self.seconds = perf_counter() - began

    def stats(self):
        return Listing(entries=self.entries, seconds=self.seconds)

    def part(self, ranks):
        return Listing(entries=sum(rank.entries for rank in ranks), seconds=max(rank.seconds for rank in ranks))
