"""`dlio models`."""

from collections.abc import Sequence

from dlio.cli.arguments import Parser
from dlio.cli.terminal import Terminal
from dlio.cli.text import columns
from dlio.models import zoo


def _line(parameters: str, input_shape: str, output_shape: str, loss: str) -> str:
    return f"{parameters:>11}  {input_shape:15}{output_shape:15}{loss}"


def main(words: Sequence[str], terminal: Terminal) -> None:
    Parser("dlio models", "List the built-in networks. Shapes are of one sample.", terminal, keys=False).parse_args(
        words
    )
    models = []
    rows = [("name", _line("parameters", "input", "output", "loss"))]
    for name in zoo.names():
        graph = zoo.graph_named(name)
        shapes = {"input_shape": list(graph.input_shape), "output_shape": list(graph.output_shape)}
        models.append({"name": name, "parameters": graph.parameters, **shapes, "loss": graph.loss})
        inputs, outputs = ("x".join(map(str, shape)) for shape in shapes.values())
        rows.append((name, _line(f"{graph.parameters:,}", inputs, outputs, graph.loss)))
    terminal.answer({"schema": 1, "models": models}, lambda _: columns(rows))
