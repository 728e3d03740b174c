"""`dlio validate`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dlio.cli.arguments import Parser, count
from dlio.cli.model_options import add_model_options, keys_from, number, preparation_from
from dlio.cli.terminal import Terminal
from dlio.cli.text import columns
from dlio.errors import CheckFailedError, UsageError
from dlio.models.sources import FRAMEWORKS, source_of
from dlio.study.validation import RANDOM_SAMPLES, TOLERANCES, Validation, validate
from dlio.units import plural


def main(words: Sequence[str], terminal: Terminal) -> None:
    description = "Check that frameworks and runtimes give a model's outputs alike, and measure its accuracy."
    parser = Parser("dlio validate", description, terminal, keys=False)
    parser.add_argument("model", metavar="MODEL", help="as model.name; on the CPU, it is the reference")
    parser.add_argument(
        "others", nargs="*", metavar="OTHER", help="what to compare with it (itself, in other frameworks)"
    )
    parser.add_argument(
        "--framework",
        choices=FRAMEWORKS["builtin"],
        action="append",
        help="of what is compared; may be repeated (all that can)",
    )
    parser.add_argument("--device", help="of what is compared, as model.device (cpu)")
    parser.add_argument("--provider", help="of what is compared, as model.provider")
    parser.add_argument("--batch-size", type=count, default=4, metavar="N", help="for a free batch axis (%(default)s)")
    defaults = ", ".join(f"{value:g} for {name}" for name, value in TOLERANCES.items())
    parser.add_argument(
        "--tolerance",
        type=number("0 or more", lambda value: value >= 0),
        metavar="SHARE",
        help=f"of an output's largest value ({defaults})",
    )
    samples = f"how many to run (every image, or {RANDOM_SAMPLES} random ones)"
    add_model_options(parser, "of what is compared", "run these; a subfolder for each class gives accuracy", samples)
    parser.add_argument(
        "--labels", type=Path, metavar="FILE", help="lines of an image's path in --images, and its class"
    )
    for top in (1, 5):
        parser.add_argument(
            f"--min-top{top}",
            type=number("from 0 to 1", lambda value: 0 <= value <= 1),
            metavar="SHARE",
            help=f"the top-{top} accuracy that each must reach",
        )
    options = parser.parse_intermixed_args(words)
    keys = keys_from(options, terminal)

    def work() -> dict[str, Any]:
        if options.labels and not options.images:
            raise UsageError("--labels is for --images, which is not given.")
        if len(keys.model.device) > 1:
            raise UsageError("--device takes one device.")
        job = Validation(
            tuple(map(source_of, (options.model, *options.others))),
            tuple(options.framework or ()),
            options.precision and keys.model.precision,
            keys.model.device[0],
            options.provider,
            options.input_shape,
            keys.train.seed,
            options.batch_size,
            options.samples,
            options.tolerance,
            options.images,
            options.labels,
            preparation_from(options),
            {top: least for top in (1, 5) if (least := getattr(options, f"min_top{top}")) is not None},
        )
        return validate(job, terminal)

    with terminal.cluster.together():
        found = terminal.cluster.first(work)
    terminal.answer(found, _describe)
    if failed := [run for run in found["runs"] if not run["holds"]]:
        more = f", and so {'does' if len(failed) == 2 else 'do'} {len(failed) - 1} more" * (len(failed) > 1)
        raise CheckFailedError(f"{failed[0]['model']} fails in {failed[0]['framework']}{more}: {failed[0]['fault']}.")


def _run(run: dict[str, Any]) -> str:
    stored = f" from {run['stored_precision']} weights" * (run["stored_precision"] not in (run["precision"], "float32"))
    parts = [f"{run['model']} in {run['framework']}, {run['precision']}{stored}, on {run['device']}"]
    if run["top1"] is not None:
        parts.append(f"top-1 {run['top1']:.2%}, top-5 {run['top5']:.2%}")
    if run["fault"]:
        parts.append(run["fault"])
    elif run["difference"] is not None:
        parts.append(f"differs by {run['difference']:.2g}, within {run['tolerance']:g}")
    return "; ".join(parts)


def _describe(found: dict[str, Any]) -> str:
    reference, *others = found["runs"]
    rows = [
        ("Input", plural(found["samples"], "image" if found["input"] == "images" else "random sample")),
        ("Reference", _run(reference)),
        *(("Agrees" if run["holds"] else "FAILS", _run(run)) for run in others),
        *(("Not run", f"{one['model']} in {one['framework']}: {one['reason']}") for one in found["skipped"]),
    ]
    return columns(rows)
