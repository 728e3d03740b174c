"""The requests of seeded users. What a user sends depends on the seed and the user's number alone."""

import math
from collections.abc import Iterator
from itertools import count
from random import Random
from typing import NamedTuple

import numpy as np

from dlio._native.blocks import hashes_of
from dlio._native.prng import derive
from dlio.workload.keys.kv_cache import KvCacheKeys

_LOG_DEVIATION = 0.75  # of the lengths of messages and answers
_LONGEST_FACTOR = 8  # No length and no conversation is longer than so many times the mean.

# MLPerf Storage's three kinds of user: the ranges of their context's tokens, answer's tokens and seconds of thought.
_MLPERF_USERS = (
    ((512, 4096), (50, 200), (0.1, 0.5)),
    ((4096, 25_000), (100, 500), (0.2, 1.0)),
    ((4096, 16_384), (200, 800), (0.3, 1.5)),
)
MLPERF_MOST_TOKENS = 25_000
_MLPERF_MOST_TURNS = 50
_MLPERF_GOES_ON = 0.8
_MLPERF_TOKENS_A_READ = 32
_MLPERF_PREFILL_ONLY_TOKENS = 10_000


class Request(NamedTuple):
    """A prompt, as the hashes of its blocks."""

    hashes: list[int]
    input_tokens: int
    output_tokens: int
    think_seconds: float = 0  # before it is sent
    seen_blocks: int = 0  # so many of its blocks are the system prompt's, or were in the user's last request


class TurnFile(NamedTuple):
    hash: int
    tokens: int


class MlperfTurn(NamedTuple):
    """A request of MLPerf's: it reads the earlier turns, writes its own file, and reads that `rereads` times."""

    earlier: tuple[TurnFile, ...]
    own: TurnFile
    rereads: int
    output_tokens: int
    think_seconds: float


def _length(random: Random, mean: int) -> int:
    drawn = random.lognormvariate(math.log(mean) - _LOG_DEVIATION**2 / 2, _LOG_DEVIATION)
    return min(max(round(drawn), 1), _LONGEST_FACTOR * mean)


def _chain(key: int, blocks: int) -> list[int]:
    """Return the hashes of a text's blocks. A key stands for one text, so a hash stands for one prefix of it."""
    return hashes_of(key, np.arange(blocks, dtype=np.uint64))


def system_prompts(keys: KvCacheKeys, seed: int, rank: int) -> Iterator[list[int]]:
    """Yield the hashes of each system prompt."""
    for number in range(keys.system_prompts):
        yield _chain(derive(seed, "kv prompt", rank, number), keys.system_prompt_tokens // (keys.block_tokens or 1))


def requests_of(user: int, keys: KvCacheKeys, seed: int, block_tokens: int, rank: int = 0) -> Iterator[Request]:
    """Yield a user's requests without end. Each prompt is the last one, its answer and a new message.

    As in the serving stacks, only full blocks are cached. Each rank has system prompts of its own, so that a store
    which deduplicates finds nothing.
    """
    random = Random(derive(seed, "kv user", user))
    shared_blocks = keys.system_prompt_tokens // block_tokens
    for conversation in count():
        prompt_key = derive(seed, "kv prompt", rank, random.randrange(keys.system_prompts))
        own_key = derive(seed, "kv conversation", user, conversation)
        tokens = keys.system_prompt_tokens
        seen_blocks = shared_blocks
        for _ in range(round(_LONGEST_FACTOR * keys.turns)):
            tokens += _length(random, keys.message_tokens)
            output_tokens = _length(random, keys.output_tokens)
            think_seconds = random.expovariate(1) * keys.think_time / (keys.speed or math.inf)
            hashes = _chain(prompt_key, shared_blocks) + _chain(own_key, tokens // block_tokens - shared_blocks)
            yield Request(hashes, tokens, output_tokens, think_seconds, seen_blocks)
            seen_blocks = len(hashes)
            tokens += output_tokens
            if random.random() * keys.turns < 1:
                break


def in_mid_conversation(requests: Iterator[Request], keys: KvCacheKeys, random: Random) -> Request:
    """Skip to where a user may be long after the start, and return the next request, with the time until it."""
    for _ in range(round(keys.turns * random.uniform(4, 8))):
        next(requests)
    request = next(requests)
    if not keys.speed:
        return request
    # The user may still be waiting for the last answer. The time left of a thought is distributed as a whole one is.
    answer_seconds = keys.output_tokens / keys.decode_tokens_per_second
    answer_seconds += (keys.message_tokens + keys.output_tokens) / keys.prefill_tokens_per_second
    left_seconds = answer_seconds - random.uniform(0, answer_seconds + keys.think_time / keys.speed)
    return request._replace(think_seconds=request.think_seconds + max(left_seconds, 0))


def mlperf_turns_of(user: int, speed: float, seed: int) -> Iterator[MlperfTurn]:
    """Yield the turns of one of MLPerf Storage's users without end."""
    random = Random(derive(seed, "kv user", user))
    contexts, answers, thoughts = random.choice(_MLPERF_USERS)
    most_tokens = random.randint(*contexts)
    most_output = random.randint(*answers)
    think_seconds = random.uniform(*thoughts) / (speed or math.inf)
    earlier: tuple[TurnFile, ...] = ()
    for number in count():
        if random.random() >= _MLPERF_GOES_ON or len(earlier) >= _MLPERF_MOST_TURNS:
            earlier = ()
        own = TurnFile(derive(seed, "kv turn", user, number), random.randint(most_tokens // 4, most_tokens))
        output_tokens = random.randint(most_output // 4, most_output)
        decodes = own.tokens < _MLPERF_PREFILL_ONLY_TOKENS
        rereads = 1 + math.ceil(output_tokens / _MLPERF_TOKENS_A_READ) if decodes else 0
        yield MlperfTurn(earlier, own, rereads, output_tokens, think_seconds * random.uniform(0.8, 1.2))
        earlier += (own,)
