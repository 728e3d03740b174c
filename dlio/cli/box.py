"""`dlio box`."""

from collections.abc import Sequence
from pathlib import Path

from dlio.cli.arguments import Parser
from dlio.cli.terminal import Terminal
from dlio.compat.sweeps import SWEEP_TRANSLATORS
from dlio.study.box import Box, write_box
from dlio.study.box_scripts import ENGINES, ImageOptions
from dlio.study.launch.package import EXTRAS


def main(words: Sequence[str], terminal: Terminal) -> None:
    description = "Package a sweep with this very dlio: a Dockerfile, an Apptainer definition, build.sh and run.sh."
    parser = Parser("dlio box", description, terminal, keys=False)
    add = parser.add_argument  # The second spelling of an option is MLBox's.
    add("--config", required=True, metavar="FILE", help="what `dlio sweep --config` takes")
    add("--output", "--work_dir", type=Path, default="box", metavar="DIR", help="a new or empty folder (%(default)s)")
    add("--base-image", "--base_image", default="python:3.12", metavar="NAME", help="to build on (%(default)s)")
    add("--image", "--docker_image", default="dlio-box", metavar="NAME", help="the image to build (%(default)s)")
    add("--engine", "--docker_launcher", default="docker", choices=ENGINES, help="for the scripts (%(default)s)")
    add("--extra", action="append", default=[], choices=EXTRAS, help="to install with dlio; may be repeated")
    add("--gpus", action="store_true", help="give the container the host's NVIDIA GPUs")
    add("--hashtag", metavar="COMMIT", help="MLBox's; it has no effect")
    options = parser.parse_args(words)
    if options.hashtag:
        terminal.warn(["--hashtag has no effect: a box holds the dlio that makes it."])
    image = ImageOptions(
        base_image=options.base_image,
        name=options.image,
        engine=options.engine,
        extras=options.extra,
        gpus=options.gpus,
    )
    box = terminal.cluster.first(lambda: write_box(options.config, options.output, SWEEP_TRANSLATORS, image))
    terminal.answer(box, _describe)


def _describe(box: Box) -> str:
    folder = box.folder
    return f"Wrote a box to {folder}. Build it with {folder}/build.sh, and run it with {folder}/run.sh."
