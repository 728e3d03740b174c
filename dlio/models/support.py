"""The layers that a framework lacks. This needs no framework, so that a plan can refuse a network."""

from dlio.models import layers
from dlio.models.graph import Graph, Node

_LACKS = {
    "caffe": {"1D Pooling", "3D Pooling", "InstanceNorm", "LayerNorm", "ToSequence", "Recurrence", "Attention"},
    "caffe2": {"1D Upsampling", "3D Upsampling", "Recurrence"},
}


def _kind(node: Node) -> str:
    name = type(node.layer).__name__
    return f"{len(node.shape) - 1}D {name}" if isinstance(node.layer, layers.Pooling | layers.Upsampling) else name


def lacking_layers(framework: str, graph: Graph) -> list[str]:
    """Return the kinds of layer in a graph that a framework cannot build."""
    return sorted(_LACKS.get(framework, set()).intersection(map(_kind, graph.nodes)))
