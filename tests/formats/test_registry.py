"""A built-in format is one module and one line in `FORMAT_TRAITS`."""

import importlib
import pkgutil
from pathlib import Path

import pytest

import dlio.formats
from dlio.formats import format_named
from dlio.formats.format import Format
from dlio.workload.keys.dataset import FORMATS
from tests.support import generate, run


def test_the_table_lists_exactly_the_modules_that_define_a_format():
    names = [module.name for module in pkgutil.iter_modules(dlio.formats.__path__)]
    defined = {name for name in names if hasattr(importlib.import_module(f"dlio.formats.{name}"), "FORMAT")}
    assert defined == set(FORMATS)


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_is_found_again_from_the_files_that_it_writes(name):
    assert isinstance(format_named(name), Format)
    generate(name, files=2, samples=1)
    Path("data/dlio-manifest.json").unlink()
    result = run()
    assert (result["workload"]["dataset"]["format"], result["train"]["samples"]) == (name, 2)
