"""The groups of a collective read, and who reads for each."""

from collections.abc import Sequence

import numpy as np

from dlio._native.prng import derive


def split_ranks(hosts: Sequence[str], count: int) -> list[list[int]]:
    """Split the ranks into `count` groups. A group is whole hosts, or part of one host where groups outnumber them."""
    by_host: dict[str, list[int]] = {}
    for rank, host in enumerate(hosts):
        by_host.setdefault(host, []).append(rank)
    ranks = list(by_host.values())
    if count <= len(ranks):
        parts = np.array_split(np.arange(len(ranks)), count)
        return [sorted(rank for host in part for rank in ranks[host]) for part in parts]
    sizes = np.array(list(map(len, ranks)))
    groups_per_host = np.ones(len(ranks), np.int64)
    for _ in range(count - len(ranks)):
        groups_per_host[np.argmax(sizes / groups_per_host)] += 1
    return [part.tolist() for parts in map(np.array_split, ranks, groups_per_host) for part in parts]


def draw_readers(groups: Sequence[Sequence[int]], seed: int, epoch: int) -> list[int]:
    """Return the rank that reads for each group in an epoch."""
    return [group[derive(seed, "reader", epoch, number) % len(group)] for number, group in enumerate(groups)]
