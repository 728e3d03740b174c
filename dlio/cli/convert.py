"""`dlio convert`."""

from collections.abc import Sequence
from pathlib import Path

from dlio.cli.arguments import Parser, count
from dlio.cli.model_options import add_model_options, keys_from, several, transform_from
from dlio.cli.terminal import Terminal
from dlio.cli.text import columns
from dlio.errors import UsageError
from dlio.models.sources import CONVERTIBLE, source_of
from dlio.study.conversion import CALIBRATION_SAMPLES, SUFFIXES, Conversion, ConversionResult, convert
from dlio.units import format_bytes, plural


def main(words: Sequence[str], terminal: Terminal) -> None:
    parser = Parser("dlio convert", "Write a model as ONNX or as OpenVINO IR, to new files.", terminal, keys=False)
    parser.add_argument("model", metavar="MODEL", help="as model.name")
    parser.add_argument("-o", "--output", type=Path, default=Path(), help="a folder, or a .onnx or .xml file (here)")
    parser.add_argument("--to", choices=SUFFIXES, help="the format (that of --output, or onnx)")
    parser.add_argument(
        "--batch-size",
        type=several(count),
        action="extend",
        metavar="N[,N...]",
        help="a file for each (one, with a free batch axis)",
    )
    parser.add_argument("--framework", choices=("pytorch", "tensorflow"), help="of a package.module:function (pytorch)")
    parser.add_argument("--symmetric", action="store_true", help="quantise as TensorRT needs")
    samples = f"how many to calibrate int8 on ({CALIBRATION_SAMPLES})"
    add_model_options(parser, "the model's own", "calibrate int8 on these, and not on random input", samples)
    options = parser.parse_args(words)
    keys = keys_from(options, terminal)

    def work() -> ConversionResult:
        source = source_of(options.model)
        named = {suffix: name for name, suffix in SUFFIXES.items()}.get(options.output.suffix.lower())
        if named and options.to not in (None, named):
            raise UsageError(
                f"--to is {options.to}, whose files end in {SUFFIXES[options.to]}. Rename {options.output}."
            )
        if options.framework and source.kind != "function":
            raise UsageError(f"--framework is only for a package.module:function, and {source.name} is not one.")
        if source.kind not in (*CONVERTIBLE, "ir"):
            raise UsageError(f"dlio cannot convert {source.name}. It runs only with framework={source.frameworks[0]}.")
        job = Conversion(
            source=source,
            framework=options.framework or source.frameworks[0],
            format=options.to or named or ("openvino" if source.kind == "ir" else "onnx"),
            output=options.output,
            precision=keys.model.precision if options.precision else None,
            batches=tuple(dict.fromkeys(options.batch_size or [None])),
            input_shape=options.input_shape,
            seed=keys.train.seed,
            samples=options.samples,
            images=options.images,
            transform=transform_from(options),
            symmetric=options.symmetric,
        )
        return convert(job)

    with terminal.cluster.together():
        found = terminal.cluster.first(work)
    terminal.answer(found, _describe)


def _describe(found: ConversionResult) -> str:
    rows = [("Model", f"{found.model}, in {found.precision}")]
    if (calibration := found.calibration) and calibration.folder:
        rows.append(("Calibrated", f"on {plural(calibration.samples, 'image')} of {calibration.folder}"))
    elif calibration:
        samples = plural(calibration.samples, "random sample")
        rows.append(("Calibrated", f"on {samples}, which is enough to time it. For accuracy, give --images."))
    for file in found.files:
        batches = f"batches of {file.batch_size or 'any size'}, samples of {file.input_shape}"
        rows.append(("Wrote", f"{file.path}: {format_bytes(file.bytes)}, {batches}"))
    return columns(rows)
