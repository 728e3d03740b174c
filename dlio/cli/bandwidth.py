"""`dlio bandwidth`."""

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING

from dlio.cli.arguments import Parser, count, load, split_overrides
from dlio.cli.terminal import Terminal
from dlio.cli.text import columns
from dlio.compute.selection import check_devices, own_device
from dlio.units import format_bytes, format_seconds, parse_bytes

if TYPE_CHECKING:
    from dlio.compute.bandwidth import Bandwidths

_SIZES = (1 << 20, 16 << 20, 256 << 20)


def _size(text: str) -> int:
    try:
        if 0 < (size := parse_bytes(text)) < 2**48:
            return size
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} should be a size, such as 64MiB")


def main(words: Sequence[str], terminal: Terminal) -> None:
    description = "Time copies to a GPU and back, from pinned and from pageable memory. Ranks copy at the same time."
    parser = Parser("dlio bandwidth", description, terminal, keys=False)
    parser.add_argument("--device", default="cuda", help="as model.device (%(default)s); cpu times a copy in memory")
    parser.add_argument("--size", type=_size, action="append", help="of a copy; may be repeated (1, 16 and 256 MiB)")
    parser.add_argument("--repeats", type=count, default=20, help="copies whose median is given (%(default)s)")
    options = parser.parse_args(words)
    cluster = terminal.cluster
    devices = load(None, split_overrides([f"model.device={options.device}"]), options, terminal).model.device
    with cluster.together():
        check_devices(devices, "pytorch")
        from dlio.compute.bandwidth import Bandwidths, measure  # It imports PyTorch, which takes seconds.

        own = measure(own_device(devices, cluster), options.size or _SIZES, options.repeats, cluster)
        terminal.answer(Bandwidths(devices=cluster.gather(own)), _describe)


def _describe(found: "Bandwidths") -> str:
    rows = []
    for device in found.devices:
        rows.append((f"{device.device} on {device.host}", device.device_name or "its own memory"))
        for copy in device.copies:
            case = f"  {format_bytes(copy.bytes)}, {copy.memory}, {copy.direction.replace('_', ' ')}"
            rows.append((case, f"{format_bytes(copy.bytes_per_second)}/s, {format_seconds(copy.seconds)}"))
    return columns(rows)
