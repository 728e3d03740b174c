"""What generation made."""

from dlio.documents import Model, means
from dlio.results.models.steps import Spread


class GeneratedSplit(Model):
    """One generated split of a dataset."""

    folder: str = means("Where it is.")
    files: int = means("How many it has.")
    samples: int = means("In all of them.")
    bytes: int = means("That they take.")
    reused: bool = means("Whether a whole one was there already.")
    seconds: float | None = means("Until it was on the storage, or `null` if it was reused.")
    retries: int = means("Requests to an object store that were made again.", default=0)
    write_request_seconds: Spread = means("One write.", factory=Spread)
    fsync_seconds: Spread = means("One host's flush at the end.", factory=Spread)


class Generate(GeneratedSplit):
    """The files to train on."""

    valid: GeneratedSplit | None = means("The files to evaluate on.", default=None)
