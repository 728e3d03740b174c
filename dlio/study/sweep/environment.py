"""Hands a run its secrets in its environment. Any user of a host can read a command line, and a log keeps it."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from dlio.redaction import holds_secret, redact, remember
from dlio.study.launch.keys import APPTAINERS, DOCKERS, Launch
from dlio.study.sweep.planning import Experiment
from dlio.workload.keys import value_of
from dlio.workload.keys.storage import CREDENTIALS, SECRET_KEYS

Document = dict[str, Any]

_ASSIGNMENT = re.compile(r"(--env=)?([A-Za-z_]\w*)=(.*)", re.DOTALL)
_CLEAN_ENVIRONMENT = {"-e", "--cleanenv", "-C", "--containall", "--compat"}
_OPEN_MPI_LIST = "OMPI_MCA_mca_base_env_list"


class SecretEnvironment(NamedTuple):
    """An experiment, with its secrets taken out of all but `private`."""

    launch: Launch
    keys: Document  # the workload, which refers to variables for its secrets
    public: dict[str, str]  # the variables that may stand on the command line
    private: dict[str, str]  # those for the environment of the launcher, which passes them on


def _variable(key: str) -> str:
    return "DLIO_" + re.sub(r"\W", "_", key).upper()


def _referring(keys: Document, masked: Document, prefix: str, private: dict[str, str]) -> None:
    for name, value in keys.items():
        if isinstance(value, dict):
            _referring(value, masked[name], f"{prefix}{name}.", private)
        elif isinstance(value, str) and masked[name] != value:
            private[_variable(prefix + name)] = value
            keys[name] = f"${{oc.env:{_variable(prefix + name)}}}"


def _workload_keys(one: Experiment, private: dict[str, str]) -> Document:
    keys = one.keys
    for key in SECRET_KEYS:
        if key.endswith(CREDENTIALS) and (secret := value_of(one.workload, key)):
            section, options, name = key.split(".")
            private[_variable(key)] = secret.get_secret_value()
            keys[section][options][name] = f"${{oc.env:{_variable(key)}}}"
    _referring(keys, redact(keys), "", private)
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
    """After one of `flags`, a variable's bare name stands for its value in the environment."""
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


def secret_environment(one: Experiment) -> SecretEnvironment:
    private = {name: value for name, value in one.environment.items() if holds_secret({f"runtime.env.{name}": value})}
    public = {name: value for name, value in one.environment.items() if name not in private}
    keys = _workload_keys(one, private)
    engine = one.launch.container
    exports = [] if one.launch.launcher == "srun" else ["-x"]  # to srun, -x excludes nodes
    prefix = tuple(_prefix(one.launch.prefix, private))
    launcher_args = tuple(_arguments(one.launch.launcher_args, exports, private))
    container_args = tuple(_arguments(one.launch.container_args, ["-e", "--env"] if engine in DOCKERS else [], private))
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
    return SecretEnvironment(one.launch.model_copy(update=words), keys, public, private)
