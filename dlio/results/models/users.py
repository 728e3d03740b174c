"""The whole of `capacity.json`, for a KV cache."""

from typing import Literal

from dlio.documents import Json, Model, means
from dlio.results.models.run import Bound, Outcome
from dlio.results.models.system import HostKind

UsersBound = Literal[Bound, "space", "requests"]


class UsersTrial(Model):
    """One run with some number of users."""

    users: int = means("Over all ranks.")
    long: bool = means("Whether it had the length that confirms an answer.")
    target_met: bool = means("Whether it kept `kv_cache.first_token_target`.")
    first_token_p99_seconds: float | None = means("What was held against the target.")
    prefill_p99_seconds: float | None = means("The same, of the prefill alone.")
    requests: int = means("That arrived.")
    hit_percent: float | None = means("The share of their blocks that were cached.")
    blocks_evicted: int = means("To make room.")
    read_bytes_per_second: float | None = means("From the storage.")
    write_bytes_per_second: float | None = means("To the storage.")
    seconds: float = means("How long it served.")
    bound: Bound | None = means("Its verdict.")
    text: str | None = means("The evidence for that.")
    warnings: list[str] = means("What to know before trusting its figures.")


class UsersResult(Outcome):
    """What a search found. The answer's fields are `null` if it was cut short."""

    started: str = means("In UTC.")
    ranks: int = means("Processes.")
    hosts: int = means("That they ran on.")
    users: int | None = means("The most that kept the target, over all ranks.", default=None)
    confirmed: bool | None = means("Whether a long trial bore that out.", default=None)
    bound: UsersBound | None = means("What ended the search.", default=None)
    lower_bound: bool | None = means("Whether that was anything but the storage.", default=None)
    text: str | None = means("The evidence, and what to try.", default=None)
    read_bytes_per_second: float | None = means("Of the trial that the answer rests on.", default=None)
    write_bytes_per_second: float | None = means("Of the same trial.", default=None)
    trials: list[UsersTrial] = means("In order.", factory=list)
    warnings: list[str] = means("What to know before trusting the answer.", factory=list)
    system: list[HostKind] = means("Each kind of host.", factory=list)
    workload: Json = means("The keys, with all that was found filled in.", factory=dict)
