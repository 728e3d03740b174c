"""`dlio env`."""

from collections.abc import Sequence

from dlio.cli.arguments import Parser
from dlio.cli.terminal import Terminal
from dlio.cli.text import columns
from dlio.compute import environments
from dlio.compute.environments import RECIPES
from dlio.documents import Model, means
from dlio.meters.progress import log
from dlio.units import format_bytes


class _Environment(Model):
    """A framework's environment."""

    name: str = means("As in `framework=NAME`.")
    state: environments.State = means("An `incomplete` one was interrupted or failed. `create` builds it again.")
    python: str | None = means("Its interpreter, if it is ready.")
    bytes: int = means("Of its files.")
    packages: list[str] = means("The pins that it was built from, or that `create` would use.")


class _Environments(Model):
    """What `dlio env --json` prints."""

    schema: int = means("The version of this format.", default=1)
    environments: list[_Environment] = means("Those that were named, or all.")


def main(words: Sequence[str], terminal: Terminal) -> None:
    description = "Manage the environments in which the older frameworks run. They lie in ~/.cache/dlio/environments."
    parser = Parser("dlio env", description, terminal, keys=False)
    parser.add_argument("action", choices=("create", "list", "remove"))
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(RECIPES))
    options = parser.parse_intermixed_args(words)
    log.setLevel((options.log_level or "info").upper())
    names = list(dict.fromkeys(name.lower() for name in options.names))
    if unknown := [name for name in names if name not in RECIPES]:
        parser.error(f"there is no environment {unknown[0]}, only {', '.join(RECIPES)}")
    if not names and options.action != "list":
        parser.error(f"name what to {options.action}: {', '.join(RECIPES)}")

    def work() -> _Environments:
        for name in names:
            if options.action == "create" and not environments.create(name, terminal):
                terminal.tell(f"{name} is there already.")
            if options.action == "remove" and not environments.remove(name):
                terminal.tell(f"There is no environment {name} to remove.")
        return _Environments(environments=[_environment(name) for name in names or RECIPES])

    with terminal.cluster.together():
        found = terminal.cluster.first(work)
    terminal.answer(found, _describe)


def _environment(name: str) -> _Environment:
    state = environments.state_of(name)
    return _Environment(
        name=name,
        state=state,
        python=str(environments.python_path(name)) if state == "ready" else None,
        bytes=0 if state == "absent" else environments.bytes_in(environments.folder_of(name)),
        packages=environments.packages_of(name),
    )


def _describe(found: _Environments) -> str:
    rows = []
    for environment in found.environments:
        size = f", {format_bytes(environment.bytes)}" if environment.bytes else ""
        rest = environment.python or f"`dlio env create {environment.name}` builds it"
        rows.append((environment.name, f"{environment.state}{size}: {rest}"))
    return columns(rows)
