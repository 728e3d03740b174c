"""Training leaves out a validation split, though nothing is named train."""

from pathlib import Path

import pytest

from tests.support import run


@pytest.mark.parametrize(
    ("trained", "held_out"),
    [("corpus.jsonl", "validation.jsonl"), ("corpus/a.jsonl", "val/a.jsonl")],
)
def test_the_rest_is_trained_on(trained, held_out):
    for name, lines in ((trained, 5), (held_out, 2)):
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Path("data", name).write_text('{"text": "a"}\n' * lines)
    result = run(workflow={"evaluation": True})
    assert (result["train"]["samples"], result["evaluation"]["samples"]) == (5, 2)
