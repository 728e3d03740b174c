"""`dlio models`."""

from collections.abc import Sequence

from dlio.cli.arguments import Parser
from dlio.cli.terminal import Terminal
from dlio.documents import Model, means
from dlio.models import zoo
from dlio.models.sources import FRAMEWORKS
from dlio.models.support import lacking_layers
from dlio.workload.keys.real_model import WORKER_FRAMEWORKS


class _Network(Model):
    """A built-in network."""

    name: str = means("For `model.name`.")
    parameters: int = means("Trainable values.")
    input_shape: list[int] = means("Of one sample.")
    output_shape: list[int] = means("For one sample.")
    loss: str = means("That training minimises.")
    lacking_layers: dict[str, list[str]] = means("For each framework that cannot run it, the layers that it lacks.")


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
        lacking_layers={name: kinds for name in FRAMEWORKS["builtin"] if (kinds := lacking_layers(name, graph))},
    )


def _line(name: str, parameters: str, input_shape: str, output_shape: str, loss: str, *frameworks: str) -> str:
    cells = "".join(f"{cell:7}" for cell in frameworks)
    return f"{name:21}{parameters:>11}  {input_shape:15}{output_shape:15}{loss:12}{cells}".rstrip()


def _describe(networks: _Networks) -> str:
    lines = [_line("name", "parameters", "input", "output", "loss", *WORKER_FRAMEWORKS)]
    reasons = ["", "The other frameworks and runtimes take every network."]
    for network in networks.models:
        lacking = network.lacking_layers
        input_shape = "x".join(map(str, network.input_shape))
        output_shape = "x".join(map(str, network.output_shape))
        runs = ("no" if framework in lacking else "yes" for framework in WORKER_FRAMEWORKS)
        lines.append(_line(network.name, f"{network.parameters:,}", input_shape, output_shape, network.loss, *runs))
        reasons += [f"For {network.name}, {name} lacks {', '.join(kinds)}." for name, kinds in lacking.items()]
    return "\n".join(lines + reasons)
