"""The formats, engines, backends and phases that other packages add through entry points."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from dlio.errors import UsageError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint


def added(kind: str) -> dict[str, "EntryPoint"]:
    """Return the entry points of the "formats", the "engines", the "backends" or the "phases" by name."""
    from importlib.metadata import entry_points  # which takes longer to import than most runs need

    return {entry.name.lower(): entry for entry in entry_points(group=f"dlio.{kind}")}


@contextmanager
def _loading(entry: "EntryPoint") -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise UsageError(
            f"the plug-in {entry.name} ({entry.value}) does not load: {type(error).__name__}: {error}"
        ) from error


def _check_subclass(entry: "EntryPoint", loaded: object, base: type) -> None:
    if not isinstance(loaded, type) or not issubclass(loaded, base):
        wanted = f"{base.__module__}.{base.__name__}"
        raise UsageError(f"the plug-in {entry.name} ({entry.value}) is not a subclass of {wanted}.")


def plugin_class(kind: str, name: str, base: type) -> Any:
    """Load a plug-in's class, which must be a subclass of `base`."""
    entry = added(kind)[name]
    with _loading(entry):
        loaded = entry.load()
    _check_subclass(entry, loaded, base)
    return loaded


def instance(kind: str, name: str, base: type, *arguments: object) -> Any:
    """Load a plug-in's class, and call it with `arguments`."""
    entry = added(kind)[name]
    with _loading(entry):
        made = entry.load()(*arguments)
    _check_subclass(entry, type(made), base)
    return made
