"""The formats, engines, backends and phases that other packages add through entry points."""

from typing import TYPE_CHECKING, Any

from dlio.errors import UsageError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint


def added(kind: str) -> dict[str, "EntryPoint"]:
    """Return the entry points of the "formats", the "engines", the "backends" or the "phases" by name."""
    from importlib.metadata import entry_points  # which takes longer to import than most runs need

    return {entry.name.lower(): entry for entry in entry_points(group=f"dlio.{kind}")}


def instance(kind: str, name: str, base: type, *arguments: object) -> Any:
    """Load a plug-in's class, and call it with `arguments`."""
    entry = added(kind)[name]
    try:
        made = entry.load()(*arguments)
    except Exception as error:
        raise UsageError(
            f"the plug-in {name} ({entry.value}) does not load: {type(error).__name__}: {error}"
        ) from error
    if not isinstance(made, base):
        raise UsageError(f"the plug-in {name} ({entry.value}) is not a subclass of {base.__module__}.{base.__name__}.")
    return made
