"""Fixtures for pytest. Every pytest run on the machine imports this, so it imports the rest of dlio only when used."""

import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any, TypeAlias

import pytest

import dlio

_Subject: TypeAlias = "dlio.Workload | Callable[[], Any]"

_SAVED = (
    ("train", "samples_per_second"),
    ("train", "au_percent"),
    ("train", "sustained_au_percent"),
    ("train", "stall_seconds"),
    ("io", "bytes_per_second"),
    ("io", "cached_percent"),
)


@pytest.fixture(scope="session")
def dlio_dataset(tmp_path_factory: pytest.TempPathFactory) -> "Iterator[Callable[..., dlio.Workload]]":
    """A function like `dlio.load_workload` that also generates the dataset, once a session, in a temporary folder."""
    folders: dict[tuple[str, int], Path] = {}

    def make(source: str | Path | None = None, overrides: Mapping[str, Any] | None = None) -> dlio.Workload:
        keys: dict[str, Any] = {**(overrides or {}), "workflow.generate_data": False}
        workload = dlio.load_workload(source, keys)
        if "dataset.data_folder" not in keys and "data_folder" not in keys.get("dataset", ()):
            recipe = repr(workload.dataset), workload.train.seed
            if recipe not in folders:
                folders[recipe] = tmp_path_factory.mktemp("dlio-dataset")
            workload = dlio.load_workload(source, keys | {"dataset.data_folder": str(folders[recipe])})
        dlio.generate(workload)
        return workload

    yield make
    for folder in folders.values():  # pytest would keep three sessions' worth
        shutil.rmtree(folder)


@pytest.fixture
def _dlio_has_benchmark(pytestconfig: pytest.Config) -> None:
    if not pytestconfig.pluginmanager.has_plugin("pytest-benchmark"):
        pytest.fail("dlio_benchmark needs pytest-benchmark. Run `pip install pytest-benchmark`.", pytrace=False)


@pytest.fixture
def dlio_benchmark(
    _dlio_has_benchmark: None, benchmark: Any, tmp_path_factory: pytest.TempPathFactory
) -> "Callable[..., dlio.Result]":
    """A function that times a workload, or a function that makes a loader, and returns the median round's result.

    With `beside`, a second such subject runs in each round too, and the figure is the ratio of their times.
    """

    def measure(subject: _Subject, *, rounds: int = 3, beside: "_Subject | None" = None, **options: Any) -> dlio.Result:
        if not isinstance(rounds, int) or rounds < 1:
            raise dlio.DlioError(f"rounds must be 1 or more, and not {rounds!r}.")
        once = _round(subject, options, tmp_path_factory)
        reference = None if beside is None else _round(beside, options, tmp_path_factory)
        results = list[dlio.Result]()
        seconds = list[float]()

        def take_round() -> None:
            result, own_seconds = once()
            results.append(result)
            seconds.append(own_seconds / reference()[1] if reference else own_seconds)

        benchmark.pedantic(take_round, rounds=rounds)
        documents = [result.to_dict() for result in results]
        if benchmark.stats:  # the call's own time includes indexing and eviction, which would hide a regression
            benchmark.stats.stats.data[:] = seconds[-rounds:]
        for section, name in _SAVED:
            figures = [document[section][name] for document in documents]
            benchmark.extra_info[name] = None if None in figures else median(figures)
        middle = seconds.index(sorted(seconds)[len(seconds) // 2])
        benchmark.extra_info["bound"] = documents[middle]["verdict"]["bound"]
        return results[middle]

    return measure


def _timed(result: "dlio.Result", setup_seconds: float = 0) -> "tuple[dlio.Result, float]":
    train = result.to_dict()["train"]
    return result, setup_seconds + train["seconds"] + train.get("last_stall_seconds", 0)


def _round(
    subject: object, options: dict[str, Any], folders: pytest.TempPathFactory
) -> "Callable[[], tuple[dlio.Result, float]]":
    """Return what takes one round, and gives its result and its seconds. Making a loader counts."""
    from dlio.workload.keys import changed, completed

    def stressing() -> tuple[dlio.Result, float]:
        assert callable(subject)
        start = perf_counter()
        loader = subject()
        setup_seconds = perf_counter() - start
        return _timed(dlio.stress(loader, **options), setup_seconds)

    if callable(subject):
        return stressing
    if not isinstance(subject, dlio.Workload):
        raise dlio.DlioError(
            f"dlio_benchmark takes a workload, or a function that makes a loader for each round, "
            f"and not {type(subject).__name__}. Try `lambda: loader`."
        )
    if options:
        raise dlio.DlioError(
            f"{', '.join(options)} is for a loader. A workload has keys, such as train.computation_time."
        )
    if not subject.workflow.train:
        raise dlio.DlioError("there is nothing to time: workflow.train is false.")
    home = folders.mktemp("dlio-run")
    written = ("output.folder", "checkpoint.checkpoint_folder" if subject.workflow.checkpoint else "")
    moved = {key: str(home / key.split(".")[0]) for key in written if key and not changed(subject, key)}
    workload = completed(subject, moved)
    return lambda: _timed(dlio.run(workload))
