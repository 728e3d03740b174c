"""Traces as people save them, damaged ones, and the seeded users."""

import gzip
import math
from itertools import islice, pairwise
from pathlib import Path
from statistics import fmean

import pytest

from dlio.errors import UsageError
from dlio.phases.kv_cache.conversations import mlperf_turns_of, requests_of
from dlio.phases.kv_cache.trace import read_trace
from dlio.workload.keys.kv_cache import KvCacheKeys
from tests.phases.kv_cache.support import PROMPTS, line_of, serve, write_trace

SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "blank lines": lambda text: text.replace("\n", "\n \n").encode(),
    "no last newline": lambda text: text.strip().encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode("utf-8-sig")),
    "joined gzip": lambda text: b"".join(gzip.compress(line.encode("utf-8-sig")) for line in text.splitlines(True)),
    "more fields": lambda text: text.replace("{", '{"user": "é", ').encode("cp1252"),
}
GOOD = line_of([1])


@pytest.mark.parametrize("how", SAVED)
def test_a_trace_reads_the_same_however_it_was_saved(how):
    write_trace(milliseconds=7)
    Path("saved").write_bytes(SAVED[how](Path("trace.jsonl").read_text()))
    trace = read_trace("saved")
    assert trace == read_trace("trace.jsonl")
    assert [trace.ids_of(number).tolist() for number in range(len(trace))] == PROMPTS


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (GOOD[:30], "not JSON from column"),
        ("[1, 2]", "not a JSON object"),
        ("[" * 100_000, "not a JSON object"),
        (GOOD.replace("timestamp", "time"), "no timestamp"),
        (GOOD.replace(": 0,", ": NaN,"), "timestamp should be a number"),
        (GOOD.replace("512", "-1"), "input_length should be a whole number"),
        (GOOD.replace("3", "true"), "output_length should be a whole number"),
        (GOOD.replace("[1]", '["a"]'), "hash_ids should be a list"),
        (GOOD.replace("[1]", f"[{2**64}]"), "hash_ids should be a list"),
    ],
    ids=range(9),
)
def test_a_damaged_line_is_named_before_anything_is_written(line, words):
    Path("trace.jsonl").write_text(f"{GOOD}\n\n{line}\n{GOOD}\n")
    with pytest.raises(UsageError, match=f"trace.jsonl is damaged at line 3: .*{words}"):
        serve()
    assert not Path("cache").exists()


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "has no requests"),
        (gzip.compress(f"{GOOD}\n".encode() * 9)[:-9], "in its gzip stream"),
        (None, "cannot read"),
    ],
    ids=range(3),
)
def test_an_empty_truncated_or_missing_trace_is_refused(data, words):
    if data is not None:
        Path("trace").write_bytes(data)
    with pytest.raises(UsageError, match=words):
        read_trace("trace")


def test_a_conversation_stays_on_one_rank_and_the_ranks_get_equal_work():
    write_trace([[0, *range(100 * user, 100 * user + 2 + turn)] for turn in range(3) for user in range(1, 9)])
    ranks = read_trace("trace.jsonl").routed(4).reshape(3, 8)
    assert (ranks == ranks[0]).all()
    assert sorted(ranks[0]) == [0, 0, 1, 1, 2, 2, 3, 3]


def test_conversations_are_seeded_grow_by_their_turns_and_have_the_stated_means():
    keys = KvCacheKeys(system_prompts=3, system_prompt_tokens=600, think_time=4, speed=2)

    def drawn(user, seed, count=3000):
        return list(islice(requests_of(user, keys, seed, 256), count))

    requests = drawn(0, 1)
    assert requests[:20] == drawn(0, 1, 20) != drawn(0, 2, 20)
    assert all(len(request.hashes) == request.input_tokens // 256 for request in requests)
    shared = {block for request in requests for block in request.hashes[:2]}
    assert len(shared) == 3 * 2
    assert {block for request in drawn(1, 1, 100) for block in request.hashes} & {
        block for request in requests for block in request.hashes
    } == shared
    turns = [(old, new) for old, new in pairwise(requests) if old.hashes[2:] and new.hashes[2:3] == old.hashes[2:3]]
    assert all(new.hashes[: new.seen_blocks] == old.hashes for old, new in turns)
    assert len(turns) / len(requests) == pytest.approx(1 - 1 / keys.turns, abs=0.03)
    messages = [new.input_tokens - old.input_tokens - old.output_tokens for old, new in turns]
    assert fmean(messages) == pytest.approx(keys.message_tokens, rel=0.06)
    assert fmean(request.output_tokens for request in requests) == pytest.approx(keys.output_tokens, rel=0.06)
    assert fmean(request.think_seconds for request in requests) == pytest.approx(2, rel=0.06)


def test_mlperfs_turns_reread_their_own_file_unless_it_is_long():
    turns = [turn for user in range(30) for turn in islice(mlperf_turns_of(user, 1, 42), 30)]
    assert 128 <= min(turn.own.tokens for turn in turns) < 10_000 < max(turn.own.tokens for turn in turns) <= 25_000
    for turn in turns:
        assert turn.rereads == (0 if turn.own.tokens >= 10_000 else 1 + math.ceil(turn.output_tokens / 32))
    assert all(new.earlier in ((), (*old.earlier, old.own)) for old, new in pairwise(turns))
