"""Puts dlio, and an image, on a host."""

import re
import shutil
from collections.abc import Mapping, Sequence
from hashlib import sha256
from pathlib import Path
from typing import IO

from dlio.errors import DlioError
from dlio.study.launch.keys import APPTAINERS
from dlio.study.launch.ssh import SshConnection


def deploy_package(
    connection: SshConnection, home: str, package: Mapping[str, bytes], python: str, extras: Sequence[str]
) -> str:
    """Install dlio below `home`, unless this very one is there. Return its Python, relative to `home`."""
    name = f"dlio-{sha256(b''.join([*package.values(), repr((python, extras)).encode()])).hexdigest()[:16]}"
    connection.send(f"{home}/{name}", package)
    with connection.call(f"{home}/{name}", python, "install.py", "env", *extras):
        return f"{name}/env/bin/python"


def deploy_image(connection: SshConnection, folder: str, image: Path, engine: str) -> str:
    """Copy a SIF file to `folder`, or load what `docker save` wrote. Return the name to run it by."""
    if engine in APPTAINERS:
        connection.send(folder, {"image.sif": image})
        return "image.sif"

    def write_input(pipe: IO[bytes]) -> None:
        with image.open("rb") as archive:
            shutil.copyfileobj(archive, pipe)

    with connection.call(folder, engine, "load", write_input=write_input) as answer:
        names = re.findall(r"(?m)^Loaded image(?: ID|\(s\))?: ([^\s,]+)", answer.read().decode(errors="replace"))
    if not names:
        raise DlioError(f"`{engine} load` named no image in {image}. Make that file with `{engine} save`.")
    return str(names[0])
