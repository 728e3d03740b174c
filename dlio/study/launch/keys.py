"""The `launch` keys, which a sweep may set or vary as it does a workload's."""

import difflib
import shlex
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic_core import ValidationError

from dlio.errors import UnknownKeyError, UsageError
from dlio.workload.section import Section, declare
from dlio.workload.validation import Before, Limits, requirement
from dlio.workload.values import Count, OneOrMany, Word

DOCKERS = ("docker", "nvidia-docker", "podman")
APPTAINERS = ("apptainer", "singularity")


def _words(value: Any) -> Any:
    try:
        return shlex.split(value) if isinstance(value, str) else value
    except ValueError:
        raise ValueError("should close its quotes") from None


Argument = Annotated[str, Limits(pattern=r"^[^\x00]*$")]
Words = Annotated[tuple[Argument, ...], Before(_words)]


class Launch(Section):
    """How one run is started."""

    ranks: Count = declare(1, "Processes.")
    launcher: Annotated[Literal["local", "mpiexec", "srun"], Word] | None = declare(
        None, "What starts them. Unset: `local` for one rank with no `launcher_args`, else `mpiexec`."
    )
    launcher_args: Words = declare((), "More arguments for `mpiexec` or `srun`.")
    prefix: Words = declare((), "Goes before each rank's command, as in `numactl --interleave=all`.")
    container: Annotated[Literal["docker", "nvidia-docker", "podman", "apptainer", "singularity"], Word] | None = (
        declare(None, "The container engine.")
    )
    image: Argument | None = declare(None, "An image that has dlio, such as a box.")
    container_args: Words = declare((), "More arguments for the engine, before the image.")
    mounts: Annotated[tuple[Argument, ...], OneOrMany] = declare(
        (), "More folders for the container: `PATH`, `PATH:INSIDE` or `PATH:INSIDE:ro`."
    )
    gpus: bool = declare(False, "Give the container the host's NVIDIA GPUs.")
    python: Argument | None = declare(None, "The Python that has dlio. Unset: this one, or `python3` in a container.")

    @property
    def chosen_launcher(self) -> str:
        return self.launcher or ("mpiexec" if self.ranks > 1 or self.launcher_args else "local")

    def checked(self) -> Self:
        if self.launcher == "local" and (self.ranks > 1 or self.launcher_args):
            raise ValueError("launch.launcher=local starts one rank, and takes no arguments. Use mpiexec or srun")
        if self.container and (not self.image or self.image.startswith("-")):
            raise ValueError(f"launch.container={self.container} needs the name of an image in launch.image")
        unused = [name for name in ("image", "container_args", "mounts", "gpus") if getattr(self, name)]
        if unused and not self.container:
            raise ValueError(f"launch.{unused[0]} needs launch.container, such as docker or apptainer")
        if self.launcher == "srun" and self.container in DOCKERS and self.ranks > 1:
            raise ValueError(f"the ranks of srun cannot find each other under {self.container}. Use apptainer")
        return self


def launch_from(parameters: Mapping[str, Any]) -> Launch:
    """Return what the `launch.*` keys among `parameters` ask for."""
    keys = {key.removeprefix("launch."): value for key, value in parameters.items() if key.startswith("launch.")}
    try:
        return Launch.validated(keys)
    except ValidationError as error:
        problem = error.errors()[0]
    wanted = requirement(problem)
    if not problem["loc"]:
        raise UsageError(f"{wanted}.")
    name = str(problem["loc"][0])
    if name not in Launch.declared:
        nearest = difflib.get_close_matches(name, Launch.declared, 1, 0)[0]
        raise UnknownKeyError(f"unknown key launch.{name}. The nearest is launch.{nearest}.")
    if problem["type"].startswith(("string", "tuple")):
        wanted = "should be text" if name in ("image", "python") else "should be text, or a list of words"
    raise UsageError(f"bad value {keys[name]!r} for launch.{name}: it {wanted}.")
