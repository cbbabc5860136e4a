"""Output ports whose formats the user fixed."""

from collections.abc import Sequence
from itertools import zip_longest

import numpy as np

from gatefit.ir.arrays import Array
from gatefit.ir.graph import Graph
from gatefit.ir.ops import Pinned, Requantize
from gatefit.ir.ranges import Ranges

# An entry for each output, or none at all.
OutputPorts = Sequence[Requantize | None]


def append_output_ports(graph: Graph, output_ports: OutputPorts) -> Graph:
    """Return `graph` with each fixed port appended to its output."""
    pairs = zip_longest(graph.outputs.items(), output_ports)
    return Graph(
        graph.inputs, {name: y.append_op(Pinned(**vars(port))) if port else y for (name, y), port in pairs}
    )


def apply_output_ports(output_ports: OutputPorts, outputs: list[Array]) -> list[Array]:
    """Return `outputs` requantised by their fixed ports."""
    return [port.apply(y) if port else y for y, port in zip_longest(outputs, output_ports)]


def has_lossless_ports(graph: Graph, output_ports: OutputPorts) -> bool:
    """Return whether the ports represent every value that the fixed-point `graph` can produce."""
    ranges = Ranges()
    pairs = [(ranges[node], port.format) for node, port in zip(graph.outputs.values(), output_ports) if port]
    return all(np.all((y.fraction <= p.fraction) & (p.low <= y.low) & (y.high <= p.high)) for y, p in pairs)
