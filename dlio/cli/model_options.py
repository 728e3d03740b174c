"""What `dlio convert` and `dlio validate` share."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path

from dlio.cli.arguments import Parser, count, load, split_overrides
from dlio.cli.terminal import Terminal
from dlio.errors import UsageError
from dlio.study.images import ImageTransform
from dlio.workload import Workload

_TRANSFORM_OPTIONS = ("resize", "crop", "mean", "scale", "bgr")


def number(what: str, fits: Callable[[float], bool]) -> Callable[[str], float]:
    """Return an option's type."""

    def parse(text: str) -> float:
        try:
            if math.isfinite(value := float(text)) and fits(value):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} should be {what}")

    return parse


def several(kind: Callable[[str], float]) -> Callable[[str], tuple[float, ...]]:
    """Return the type of an option whose values have commas between them."""
    return lambda text: tuple(kind(word.strip()) for word in text.strip("[]").split(","))


def add_model_options(parser: Parser, precision: str, images: str, samples: str) -> None:
    parser.add_argument("--precision", help=f"float32, float16, bfloat16 or int8 ({precision})")
    parser.add_argument(
        "--input-shape",
        type=several(count),
        default=(),
        metavar="N,N,...",
        help="of one sample, if the model does not say",
    )
    parser.add_argument("--seed", help="of the weights that are not stored, and of random input (as train.seed)")
    parser.add_argument("--samples", type=count, metavar="N", help=samples)
    group = parser.add_argument_group("images", "Each value becomes (pixel - mean) / scale, for pixels from 0 to 255.")
    group.add_argument("--images", type=Path, metavar="FOLDER", help=images)
    sizing = group.add_mutually_exclusive_group()
    sizing.add_argument(
        "--resize", type=count, metavar="N", help="scale the shorter side to N, then cut out the centre"
    )
    share = number("above 0, up to 1", lambda value: 0 < value <= 1)
    sizing.add_argument("--crop", type=share, metavar="SHARE", help="keep this much of each side, then stretch")
    for name, kind in (("mean", number("a number", lambda _: True)), ("scale", number("a number, and not 0", bool))):
        group.add_argument(f"--{name}", type=several(kind), metavar="X[,X,X]", help="for all channels, or each (128)")
    group.add_argument(
        "--bgr", action="store_true", default=None, help="put blue first, before --mean and --scale apply"
    )


def transform_from(options: argparse.Namespace) -> ImageTransform:
    given = {name: value for name in _TRANSFORM_OPTIONS if (value := getattr(options, name)) is not None}
    if given and not options.images:
        raise UsageError(f"--{next(iter(given))} is for --images, which is not given.")
    return ImageTransform(**given)


def keys_from(options: argparse.Namespace, terminal: Terminal) -> Workload:
    """Return a workload that holds the options which are also keys, so that they are spelt and checked as those are."""
    keys = {"precision": "model.precision", "seed": "train.seed", "device": "model.device"}
    words = [f"{key}={value}" for name, key in keys.items() if (value := getattr(options, name, None)) is not None]
    return load(None, split_overrides(words), options, terminal)
