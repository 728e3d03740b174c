"""Collects the files that a sweep reads, to copy them into a box or to another host."""

import os
from pathlib import Path

from dlio.errors import UsageError
from dlio.study.launch.url_files import is_url, read_bytes
from dlio.study.sweep.config import Sweep
from dlio.workload.files import layers
from dlio.workload.lookup import find, preset_names


def input_files(config: str | None, sweep: Sweep, root: str) -> tuple[dict[str, bytes], list[str]]:
    """Return the files by their names below `config/`, and the options that name them once that folder is in `root`."""
    files = {}
    arguments = []
    if config:
        if not is_url(config) and not os.path.isfile(config):  # a pipe has been read already
            raise UsageError(f"{config} is not a plain file. Save it as one.")
        name = "config/config" + next(filter(config.endswith, (".json", ".xml", ".yaml", ".yml")), "")
        files[name] = read_bytes(config)
        arguments.append(f"--config={root}/{name}")
    if sweep.workload and sweep.workload not in preset_names() and os.path.isfile(os.path.expanduser(sweep.workload)):
        presets = set(map(find, preset_names()))
        top = find(sweep.workload)
        paths = [
            Path(os.path.abspath(path)) for path in (top, *dict(layers(top))) if path == top or path not in presets
        ]
        common = os.path.commonpath([path.parent for path in paths])
        names = {f"config/workloads/{path.relative_to(common)}": path for path in paths}
        files |= {name: read_bytes(path) for name, path in names.items()}
        arguments.append(f"--workload={root}/{next(iter(names))}")
    return files, arguments
