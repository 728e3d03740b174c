"""`dlio validate`."""

from collections.abc import Sequence
from pathlib import Path

from dlio.cli.arguments import Parser, count
from dlio.cli.model_options import add_model_options, keys_from, number, transform_from
from dlio.cli.terminal import Terminal
from dlio.cli.text import columns
from dlio.errors import CheckFailedError, UsageError
from dlio.models.sources import FRAMEWORKS, source_of
from dlio.study.validation import RANDOM_SAMPLES, TOLERANCES, RunFinding, Validation, ValidationResult, validate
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
    parser.add_argument("--python", metavar="PATH", help="of what is compared, as model.python")
    parser.add_argument("--weights", metavar="FILE", help="of a Caffe, Caffe2 or MXNet model, as model.weights")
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

    def work() -> ValidationResult:
        if options.labels and not options.images:
            raise UsageError("--labels is for --images, which is not given.")
        if len(keys.model.device) > 1:
            raise UsageError("--device takes one device.")
        sources = tuple(source_of(name, options.weights) for name in (options.model, *options.others))
        if options.weights and len({source.kind for source in sources if source.weights}) != 1:
            raise UsageError("--weights needs files of just one of Caffe, Caffe2 and MXNet among the models.")
        if options.python and not options.framework and len(sources[-1].frameworks) > 1:
            raise UsageError("--python needs --framework, to say what that Python has.")
        least_accuracy = {1: options.min_top1, 5: options.min_top5}
        job = Validation(
            sources=sources,
            frameworks=tuple(options.framework or ()),
            precision=keys.model.precision if options.precision else None,
            device=keys.model.device[0],
            provider=options.provider,
            python=options.python,
            input_shape=options.input_shape,
            seed=keys.train.seed,
            batch_size=options.batch_size,
            samples=options.samples,
            tolerance=options.tolerance,
            images=options.images,
            labels=options.labels,
            transform=transform_from(options),
            least_accuracy={top: least for top, least in least_accuracy.items() if least is not None},
        )
        return validate(job, terminal)

    with terminal.cluster.together():
        found = terminal.cluster.first(work)
    terminal.answer(found, _describe)
    if failed := [run for run in found.runs if not run.holds]:
        first, *others = failed
        more = f", and so {'does' if len(others) == 1 else 'do'} {len(others)} more" if others else ""
        raise CheckFailedError(f"{first.model} fails in {first.framework}{more}: {first.fault}.")


def _run(run: RunFinding) -> str:
    stored = "" if run.stored_precision in (run.precision, "float32") else f" from {run.stored_precision} weights"
    parts = [f"{run.model} in {run.framework}, {run.precision}{stored}, on {run.device}"]
    if run.top1 is not None:
        parts.append(f"top-1 {run.top1:.2%}, top-5 {run.top5:.2%}")
    if run.fault:
        parts.append(run.fault)
    elif run.difference is not None:
        parts.append(f"differs by {run.difference:.2g}, within {run.tolerance:g}")
    return "; ".join(parts)


def _describe(found: ValidationResult) -> str:
    reference, *others = found.runs
    rows = [
        ("Input", plural(found.samples, "image" if found.input == "images" else "random sample")),
        ("Reference", _run(reference)),
        *(("Agrees" if run.holds else "FAILS", _run(run)) for run in others),
        *(("Not run", f"{skip.model} in {skip.framework}: {skip.reason}") for skip in found.skipped),
    ]
    return columns(rows)
