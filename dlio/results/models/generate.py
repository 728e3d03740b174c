"""What generation made."""

from dlio.documents import Model, means
from dlio.results.models.steps import Spread


class GeneratedSplit(Model):
    """One generated split of a dataset."""

    folder: str = means("Where the split is.")
    files: int = means("The number of its files.")
    samples: int = means("The number of its samples.")
    bytes: int = means("The size of its files.")
    reused: bool = means("Whether a whole dataset was there already.")
    seconds: float | None = means("The time until it was on the storage, or `null` if it was reused.")
    retries: int = means("Requests to an object store that were made again.", default=0)
    write_request_seconds: Spread = means("The time of one write request.", factory=Spread)
    fsync_seconds: Spread = means("The time of one host's flush at the end.", factory=Spread)


class Generate(GeneratedSplit):
    """The files to train on."""

    valid: GeneratedSplit | None = means("The files to evaluate on.", default=None)
