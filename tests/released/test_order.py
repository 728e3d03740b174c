"""Each rank gets the batches that it got from the release, in the same order."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.released.order import batches
from tests.released.stored import DATA, copy, document
from tests.support import launcher


def cases_with_their_datasets(ranks):
    cases = document(f"order/{ranks}-ranks/cases.json")
    for folder in {case["keys"]["dataset.data_folder"] for case in cases}:
        copy(folder)
    return cases


def test_on_one_rank():
    cases = cases_with_their_datasets(1)

    for case, released in zip(cases, document("order/1-ranks/0.json"), strict=True):
        assert batches(case["keys"], case["epoch"]) == released, case


@pytest.mark.parametrize("ranks", [2, 3])
def test_on_several_ranks(ranks):
    cases = cases_with_their_datasets(ranks)
    program = [sys.executable, Path(__file__).with_name("order.py"), DATA / f"order/{ranks}-ranks/cases.json", "."]

    subprocess.run([*launcher(ranks), *program], check=True, timeout=120)

    for rank in range(ranks):
        today = json.loads(Path(f"{rank}.json").read_text())
        released = document(f"order/{ranks}-ranks/{rank}.json")
        for case, new, old in zip(cases, today, released, strict=True):
            assert new == old, (rank, case)
