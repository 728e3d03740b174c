"""The keys of MLCommons' fork of DLIO, and of the files that come with its `mlpstorage`, as our keys."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic_core import ValidationError

from dlio.errors import UsageError
from dlio.workload import Parameters
from dlio.workload.keys import value_of
from dlio.workload.schema import Workload
from dlio.workload.validation import requirement, validator_of
from dlio.workload.values import Count, Seconds, Word

T = TypeVar("T")

OWN_CLASSES = "DLIO's classes do not load here. Add a format or an engine as a plug-in, or time a loader by dlio.stress"
OPTIONS = "storage.storage_options"
KEY_ALIASES = {
    "storage.s3_force_path_style": f"{OPTIONS}.s3_force_path_style",
    "storage.endpoint_uris": f"{OPTIONS}.endpoint_url",
    "reader.storage_options.endpoint_url": f"{OPTIONS}.endpoint_url",
    "reader.storage_options.region": f"{OPTIONS}.region",
    "reader.seed": "train.seed",
    "reader.checkpoint_folder": "checkpoint.checkpoint_folder",
    "generator.num_workers": "dataset.generation_threads",
    "generator.buffer_size": "dataset.generation_buffer_size",
}
REFUSED_KEYS = {f"{OPTIONS}.s3_profile": "name the profile in the variable AWS_PROFILE"}

_OWN_BYTES = "dlio generates the bytes itself"
_IN_TURN = "each rank's requests go to all of a store's servers in turn"
_FOOTERS = "dlio reads the footers while it indexes, off the clock"
_WITHOUT_EFFECT = {
    "dataset.data_gen_method": _OWN_BYTES,
    "dataset.parquet.use_s3dlio_gen": _OWN_BYTES,
    "dataset.num_files_generated": "the dataset's manifest, or else a listing, gives the files' names",
    f"{OPTIONS}.use_full_object_uri": "an object's key is its path in the bucket",
    f"{OPTIONS}.secure": "the endpoint's URL says whether to use TLS",
    f"{OPTIONS}.stagger_workers": "the readers begin together",
    f"{OPTIONS}.sim_log_secs": "dlio shows its own progress",
    f"{OPTIONS}.decode_output": "the columns that are read are always decoded",
    "storage.use_mpi_endpoint_distribution": _IN_TURN,
    f"{OPTIONS}.coalesce_rgs": "each row group is read on its own",
    f"{OPTIONS}.footer_cap": _FOOTERS,
    f"{OPTIONS}.footer_batch_size": _FOOTERS,
}
# These are no keys of ours. `translate`, here and in `mlperf_places.py`, takes them out.
FOREIGN_KEYS = frozenset(
    {
        *_WITHOUT_EFFECT,
        "reader.write_threads",
        "reader.shuffle",
        "reader.data_loader_classname",
        "reader.data_loader_root",
        "storage.load_balance_strategy",
        "storage.post_generation_settle_seconds",
        f"{OPTIONS}.uri_scheme",
        f"{OPTIONS}.simulate_io",
        f"{OPTIONS}.columns",
    }
)


def checked(values: Parameters, key: str, kind: Any, default: T) -> T:
    """Return a key's value as `kind`. The translation needs it before the workload is checked, and may get text."""
    if values.get(key) is None:
        return default
    try:
        converted: T = validator_of(kind).validate_python(values[key])
    except ValidationError as error:
        wanted = requirement(error.errors()[0])
        raise UsageError(f"bad value {values[key]!r} for {key}: it {wanted}.") from None
    return converted


def ours(values: Parameters, key: str, kind: Any) -> Any:
    """Return the value of one of our keys, or its default."""
    return checked(values, key, kind, value_of(Workload(), key))


def _translate_reading(values: Parameters) -> list[str]:
    warnings = []

    def stand_for(theirs: str, key: str, value: object) -> None:
        if values.get(key) is None:
            values[key] = value
        elif values[key] != value:
            warnings.append(f"{theirs} has no effect: {key} is set.")

    if (name := values.get("reader.data_loader_classname")) is not None:
        if name != "torch.utils.data.DataLoader":
            raise UsageError(f"reader.data_loader_classname cannot be honoured: {OWN_CLASSES}.")
        stand_for("reader.data_loader_classname", "reader.data_loader", "pytorch")
    if (shuffles := checked(values, "reader.shuffle", bool, None)) is not None:
        stand_for("reader.shuffle", "reader.sample_shuffle", "seed" if shuffles else "off")
    if (columns := values.get(f"{OPTIONS}.columns")) is not None:
        listed = columns.strip("[] ").replace(" ", "").split(",") if isinstance(columns, str) else columns
        stand_for(f"{OPTIONS}.columns", "dataset.key", listed)
    if (threads := checked(values, "reader.write_threads", Count, 1)) > 1:  # 1 leaves it to the program
        stand_for("reader.write_threads", "dataset.generation_threads", threads)
    if checked(values, f"{OPTIONS}.simulate_io", bool, default=False):
        if values.get("reader.data_loader") not in (None, "synthetic"):  # Every file of mlpstorage's names a loader.
            warnings.append(f"reader.data_loader has no effect: {OPTIONS}.simulate_io is set.")
        values["reader.data_loader"] = "synthetic"
    return warnings


def translate(values: Parameters) -> list[str]:
    """Set the keys that the fork's stand for, but for the places of files and the reads in flight. Return warnings."""
    warnings = [f"{key} has no effect: {why}." for key, why in _WITHOUT_EFFECT.items() if values.get(key) is not None]
    warnings += _translate_reading(values)
    strategies = Annotated[Literal["round_robin", "random", "least_connections"], Word]
    if checked(values, "storage.load_balance_strategy", strategies, "round_robin") != "round_robin":
        warnings.append(f"storage.load_balance_strategy has no effect: {_IN_TURN}.")
    if seconds := checked(values, "storage.post_generation_settle_seconds", Seconds, 0.0):
        if str(values.get("storage.storage_type") or "local_fs").lower() == "local_fs":
            warnings.append("storage.post_generation_settle_seconds has no effect: storage.storage_type is local_fs.")
        else:
            values["dataset.settle_seconds"] = seconds
    return warnings
