"""Finds presets and workload files."""

import os
from pathlib import Path

from dlio.errors import UsageError


def _presets() -> dict[str, Path]:
    package = Path(__file__).parent.parent
    installed = package / "presets"
    folder = installed if installed.is_dir() else package.parent / "workloads"  # the latter in a checkout
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def preset_names() -> list[str]:
    """Return the names of the presets."""
    return list(_presets())


def preset_summary(name: str) -> str:
    """Return the comment that opens a preset."""
    return _presets()[name].read_text().splitlines()[0].removeprefix("# ")


def find(source: str | os.PathLike[str]) -> Path:
    """Return the file of a preset's name, or of a path."""
    presets = _presets()
    if isinstance(source, str) and source in presets:
        return presets[source]
    path = Path(os.path.expanduser(source))
    if os.path.exists(path):
        return path
    import difflib  # only an error needs it

    nearest = difflib.get_close_matches(path.stem, presets, 1)
    hint = f"The nearest preset is {nearest[0]}." if nearest else "`dlio workloads` lists the presets."
    raise UsageError(f"there is no preset or file named {os.fspath(source)}. {hint}")
