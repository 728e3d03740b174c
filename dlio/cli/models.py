"""`dlio models`."""

from collections.abc import Sequence

from dlio.cli.arguments import Parser
from dlio.cli.terminal import Terminal
from dlio.cli.text import columns
from dlio.documents import Model, means
from dlio.models import zoo


class _Network(Model):
    """A built-in network."""

    name: str = means("For `model.name`.")
    parameters: int = means("Trainable values.")
    input_shape: list[int] = means("Of one sample.")
    output_shape: list[int] = means("For one sample.")
    loss: str = means("That training minimises.")


class _Networks(Model):
    """What `dlio models --json` prints."""

    schema: int = means("The version of this format.", default=1)
    models: list[_Network] = means("Each built-in network.")


def main(words: Sequence[str], terminal: Terminal) -> None:
    parser = Parser("dlio models", "List the built-in networks. Shapes are of one sample.", terminal, keys=False)
    parser.parse_args(words)
    terminal.answer(_Networks(models=[_network(name) for name in zoo.names()]), _describe)


def _network(name: str) -> _Network:
    graph = zoo.graph_named(name)
    return _Network(
        name=name,
        parameters=graph.parameters,
        input_shape=list(graph.input_shape),
        output_shape=list(graph.output_shape),
        loss=graph.loss,
    )


def _line(parameters: str, input_shape: str, output_shape: str, loss: str) -> str:
    return f"{parameters:>11}  {input_shape:15}{output_shape:15}{loss}"


def _describe(networks: _Networks) -> str:
    rows = [("name", _line("parameters", "input", "output", "loss"))]
    for network in networks.models:
        input_shape = "x".join(map(str, network.input_shape))
        output_shape = "x".join(map(str, network.output_shape))
        rows.append((network.name, _line(f"{network.parameters:,}", input_shape, output_shape, network.loss)))
    return columns(rows)
