"""Puts dlio, and an image, on a host."""

import re
import shutil
from collections.abc import Mapping, Sequence
from hashlib import sha256
from pathlib import Path
from typing import IO

from dlio.errors import DlioError
from dlio.study.launch.keys import APPTAINERS
from dlio.study.launch.ssh import Remote


def deploy_package(remote: Remote, home: str, package: Mapping[str, bytes], python: str, extras: Sequence[str]) -> str:
    """Install dlio below `home`, unless this very one is there. Return its Python, relative to `home`."""
    name = f"dlio-{sha256(b''.join([*package.values(), repr((python, extras)).encode()])).hexdigest()[:16]}"
    remote.send(f"{home}/{name}", package)
    with remote.call(f"{home}/{name}", python, "install.py", "env", *extras):
        return f"{name}/env/bin/python"


def deploy_image(remote: Remote, folder: str, image: Path, engine: str) -> str:
    """Copy a SIF file to `folder`, or load what `docker save` wrote. Return the name to run it by."""
    if engine in APPTAINERS:
        remote.send(folder, {"image.sif": image})
        return "image.sif"

    def feed(pipe: IO[bytes]) -> None:
        with image.open("rb") as archive:
            shutil.copyfileobj(archive, pipe)

    with remote.call(folder, engine, "load", feed=feed) as answer:
        names = re.findall(r"(?m)^Loaded image(?: ID|\(s\))?: ([^\s,]+)", answer.read().decode(errors="replace"))
    if not names:
        raise DlioError(f"`{engine} load` named no image in {image}. Make that file with `{engine} save`.")
    return str(names[0])
