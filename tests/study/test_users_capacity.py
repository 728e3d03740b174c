"""`dlio capacity` for a KV cache. Its accuracy against a known limit is a benchmark."""

import json
from pathlib import Path

import pytest

from dlio.study.capacity.users.search import TrialOutcome, search
from tests.phases.kv_cache.support import files, words_of, write_trace
from tests.support import answer, command, error_of, this_process


def storage_for(short_limit, long_limit, tried):
    def attempt(users, *, long):
        tried.append(users)
        limit = long_limit if long else short_limit
        return (
            TrialOutcome.MISSED if users > limit else TrialOutcome.EASILY_MET if users < limit / 4 else TrialOutcome.MET
        )

    return attempt


@pytest.mark.parametrize("limit", [0, 1, 2, 15, 16, 17, 100, 777, 30_000])
def test_the_search_comes_within_four_percent_in_few_trials(limit):
    tried = []
    found = search(storage_for(limit, limit, tried), 16, 100_000)
    assert limit / 1.04 <= found.users <= limit < found.too_many
    assert found.confirmed == bool(limit)
    assert len(tried) <= 15


def test_a_queue_that_only_a_long_trial_shows_lowers_the_answer():
    found = search(storage_for(100, 88, []), 16, 100_000)
    assert 75 <= found.users <= 88
    assert found.confirmed
    assert not search(storage_for(100, 10, []), 16, 100_000).confirmed


def test_a_short_trial_that_a_burst_spoilt_does_not_settle_the_answer():
    assert 104 <= search(storage_for(100, 112, []), 16, 100_000).users <= 112


def test_a_trace_that_never_misses_gives_a_lower_bound(running_ranks):
    write_trace()
    found = answer("capacity", *words_of(first_token_target=1000), ranks=2, via=running_ranks)
    assert (found["users"], found["bound"], found["lower_bound"], found["confirmed"]) == (5, "requests", True, True)
    assert [trial["users"] for trial in found["trials"]] == [2, 5, 5]
    assert json.loads(Path("output/capacity.json").read_text()) == found
    assert not files()


def test_a_target_that_prefill_misses_ends_the_search_at_once():
    keys = {"trace": None, "speed": 1, "think_time": 0, "decode_tokens_per_second": 1e9, "duration": 0.3}
    words = words_of(**keys, users=64, turns=1, system_prompts=1, first_token_target=0.01)
    text = " ".join(command("capacity", *words, via=this_process).stdout.split())
    assert "Capacity 0 users with a p99 to the first token of 10 ms or less" in text
    assert "compute. With 64 users" in text
    assert "Prefill alone takes" in text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (words_of(), "kv_cache.first_token_target, which is unset"),
        (words_of(speed=1, first_token_target=1), "has no users to vary"),
        (words_of({"workflow.train": True}, first_token_target=1), "accelerators or users"),
    ],
)
def test_a_question_with_no_answer_is_refused(words, message):
    assert message in error_of("capacity", *words, status=2, via=this_process)
