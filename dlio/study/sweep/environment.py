"""Passes a run's secrets in its environment, since any user can read a command line and the log records it."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from dlio.redaction import holds_secret, redact, remember
from dlio.study.launch.keys import APPTAINERS, DOCKERS, Launch
from dlio.study.sweep.experiment import Experiment
from dlio.workload import Parameters, WorkloadDialect
from dlio.workload.keys import value_of
from dlio.workload.keys.storage import CREDENTIALS, SECRET_KEYS

_ASSIGNMENT = re.compile(r"(--env=)?([A-Za-z_]\w*)=(.*)", re.DOTALL)
_CLEAN_ENVIRONMENT = {"-e", "--cleanenv", "-C", "--containall", "--compat"}
_OPEN_MPI_LIST = "OMPI_MCA_mca_base_env_list"


class SecretEnvironment(NamedTuple):
    """How to start an experiment so that its secrets are only in the variables `private`."""

    launch: Launch
    keys: Parameters  # the workload, which refers to variables for its secrets
    public: dict[str, str]  # the variables that may stand on the command line
    private: dict[str, str]  # those for the environment of the launcher, which passes them on


def _variable(key: str) -> str:
    return "DLIO_" + re.sub(r"\W", "_", key).upper()


def _replace_secrets(keys: Parameters, masked: Parameters, prefix: str, move: Callable[[str, str], str]) -> None:
    """Replace each value that differs from its `masked` copy with what `move` returns for its key and itself."""
    for name, value in keys.items():
        if isinstance(value, dict):
            _replace_secrets(value, masked[name], f"{prefix}{name}.", move)
        elif isinstance(value, str) and masked[name] != value:
            keys[name] = move(prefix + name, value)


def _workload_keys(experiment: Experiment, dialect: WorkloadDialect, private: dict[str, str]) -> Parameters:
    def move_to_environment(key: str, secret: str) -> str:
        private[_variable(key)] = secret
        return dialect.environment_reference.format(_variable(key))

    keys = experiment.keys
    for key in SECRET_KEYS:
        if key.endswith(CREDENTIALS) and (secret := value_of(experiment.workload, key)):
            section, options, name = key.split(".")
            keys[section][options][name] = move_to_environment(key, secret.text)
    _replace_secrets(keys, redact(keys), "", move_to_environment)
    return keys


def _prefix(words: Sequence[str], private: dict[str, str]) -> Iterator[str]:
    """Leave out the secrets among the assignments that a prefix begins with."""
    for place, word in enumerate(words):
        match = _ASSIGNMENT.fullmatch(word)
        if not match and word != "env":
            yield from words[place:]
            return
        if match and holds_secret({match[2]: match[3]}):
            private[match[2]] = match[3]
        else:
            yield word


def _arguments(words: Sequence[str], flags: Sequence[str], private: dict[str, str]) -> Iterator[str]:
    """Shorten a secret NAME=VALUE after one of `flags` to NAME, which passes on the value from the environment."""
    for before, word in zip(("", *words), words, strict=False):
        match = _ASSIGNMENT.fullmatch(word)
        if match and (before in flags or word.partition("=")[0] in flags) and holds_secret({match[2]: match[3]}):
            private[match[2]] = match[3]
            yield (match[1] or "") + match[2]
        else:
            yield word


def _for_apptainer(value: str, arguments: Sequence[str]) -> str:
    """Apptainer evaluates an APPTAINERENV_ variable as a shell would, unless it is told not to."""
    return value if {"--no-eval", "--compat"} & set(arguments) else re.sub(r"[$`\\]", r"\\\g<0>", value)


def secret_environment(experiment: Experiment, dialect: WorkloadDialect) -> SecretEnvironment:
    private = {
        name: value for name, value in experiment.environment.items() if holds_secret({f"runtime.env.{name}": value})
    }
    public = {name: value for name, value in experiment.environment.items() if name not in private}
    keys = _workload_keys(experiment, dialect, private)
    engine = experiment.launch.container
    exports = [] if experiment.launch.launcher == "srun" else ["-x"]  # to srun, -x excludes nodes
    prefix = tuple(_prefix(experiment.launch.prefix, private))
    launcher_args = tuple(_arguments(experiment.launch.launcher_args, exports, private))
    container_args = tuple(
        _arguments(experiment.launch.container_args, ["-e", "--env"] if engine in DOCKERS else [], private)
    )
    remember(private)
    names = list(private)
    if engine in DOCKERS:
        container_args += tuple(f"--env={name}" for name in names)
    elif engine in APPTAINERS and not _CLEAN_ENVIRONMENT.isdisjoint(container_args):
        private |= {f"{engine.upper()}ENV_{name}": _for_apptainer(private[name], container_args) for name in names}
    # MPICH and Slurm pass the whole environment on to other hosts. Open MPI needs a list, or -x, but refuses both.
    if exports and "-x" in launcher_args:
        launcher_args += tuple(word for name in private if name not in launcher_args for word in ("-x", name))
    elif private:
        private[_OPEN_MPI_LIST] = ";".join(filter(None, [os.environ.get(_OPEN_MPI_LIST), *private]))
    words = {"prefix": prefix, "launcher_args": launcher_args, "container_args": container_args}
    return SecretEnvironment(experiment.launch.replaced(**words), keys, public, private)
