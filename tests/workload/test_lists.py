"""A list on a command line may be written as in JSON or YAML."""

import pytest

from tests.support import answer, error_of, this_process


def planned(word):
    section, key = word.partition("=")[0].split(".", 1)
    value = answer("plan", word, via=this_process)["workload"][section]
    for name in key.split("."):
        value = value[name]
    return value


@pytest.mark.parametrize("text", ['["c0", "c5"]', "['c0','c5']", "[c0, c5]", "[ c0,c5 ]"])
def test_quotes_and_spaces_make_no_difference(text):
    assert [column["name"] for column in planned(f"dataset.parquet.columns={text}")] == ["c0", "c5"]
    assert planned(f"dataset.key={text}") == ["c0", "c5"]


def test_names_stay_as_they_are_written():
    assert planned('dataset.key=["a, b", 007, no, image/encoded]') == ["a, b", "007", "no", "image/encoded"]
    assert planned("dataset.key=a, b") == "a, b"
    assert planned('dataset.record_dims=["3", 4]') == [3, 4]


@pytest.mark.parametrize("text", ['["a", "b"', "[]", "[a, a]"])
def test_a_bad_list_is_refused(text):
    assert "dataset.key" in error_of("plan", f"dataset.key={text}", status=2, via=this_process)
