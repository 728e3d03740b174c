"""Two equal readers of one network mount, each of which can keep it busy alone, should each get about half of it."""

import pytest

from tests.network import network_mount
from tests.support import answer, generate


def test_two_equal_readers_on_a_network_mount(benchmark, note):
    keys = ["reader.odirect=true", "reader.read_threads=8", "reader.verify=none", "reader.access=indexed"]
    with network_mount() as network:
        for tenant in (1, 2):
            folder = str(network.point / f"data{tenant}")
            generate("tfrecord", files=8, samples=32, size=1 << 20, folder=folder)
            keys.append(f"{tenant}:dataset.data_folder={folder}")
        with open("reader.yaml", "w") as file:
            file.write("train: {computation_time: 0}\n")
        mix = benchmark.pedantic(answer, ("mix", "reader.yaml", "reader.yaml", "--duration=4", *keys))
    slowdowns = [tenant["slowdown_percent"] for tenant in mix["tenants"]]
    p99s = [tenant["p99_slowdown_percent"] for tenant in mix["tenants"]]
    note(
        f"slowed by {slowdowns[0]:.0f}% and {slowdowns[1]:.0f}%; p99 by {p99s[0]:.0f}% and {p99s[1]:.0f}%",
        slowdowns=slowdowns,
    )
    assert slowdowns == pytest.approx([50, 50], abs=15)
