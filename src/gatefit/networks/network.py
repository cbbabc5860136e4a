"""A network stored as a graph, which compiles and trains like any model file."""

import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gatefit.errors import SaturationWarning, describe_saturations
from gatefit.ir.evaluate import evaluate_graph
from gatefit.ir.graph import Graph
from gatefit.ir.indexed import is_indexed
from gatefit.ir.ops import Affine
from gatefit.ir.range_checks import evaluate_with_overflows
from gatefit.ir.scan import Scan
from gatefit.ir.source_model import SourceModel
from gatefit.readers.column_order import reorder_to_known_columns
from gatefit.readers.input_binding import bind_events
from gatefit.support.atomic_write import write_file


def iter_matrices(graph: Graph) -> Iterator[tuple[str, Affine]]:
    """Yield each matrix with its layer's name. Names inside a recurrent cell get the suffix "/recurrent"."""
    for node in graph.nodes:
        if isinstance(node.op, Scan):
            yield from ((f"{name}/recurrent", op) for name, op in iter_matrices(node.op.cell))
        elif isinstance(node.op, Affine):
            yield node.layer, node.op


@dataclass(frozen=True, repr=False)
class Network(SourceModel):
    """A network as a graph. `latent` is the float graph that training quantised to produce it."""

    latent: Graph | None = None

    @property
    def unrounded(self) -> Graph:
        """The float graph: `latent` if there is one, and otherwise `graph`."""
        return self.latent or self.graph

    @property
    def parameters(self) -> int:
        """The number of weights and biases, pruned or not.

        Shared parameters count once, and a recurrent matrix has no bias.
        """
        sizes = {
            (name, op.weights.tobytes()): op.weights.size + op.weights[:, 0].size * ("/recurrent" not in name)
            for name, op in iter_matrices(self.unrounded)
        }
        return sum(sizes.values())

    def __repr__(self) -> str:
        return f"<gatefit.{type(self).__name__} {self.name!r} of {self.parameters:,} parameters>"

    def predict(self, x: Any) -> Any:
        """Return the output array for `x`, or a list for several outputs. A graph network takes one event.

        A trained network issues a `SaturationWarning` if it clips values beyond the range of its training.
        """
        from gatefit.quantization.program_reference import evaluate_event
        from gatefit.readers.graph_events import parse_source_events

        graph, names, indexed = self.graph, list(self.graph.inputs), is_indexed(self.graph)
        x = reorder_to_known_columns(x, names, self.columns)
        if indexed:
            inputs = parse_source_events(self, [x])[0]
        else:
            inputs = bind_events(x, {name: n.shape for name, n in graph.inputs.items()})
        outputs, overflows = evaluate_with_overflows(
            graph, inputs, evaluate_event if indexed else evaluate_graph
        )
        if overflows:
            message = describe_saturations(overflows, None if indexed else len(inputs[0]))
            warnings.warn(message, SaturationWarning, stacklevel=2)
        return outputs if len(outputs) > 1 else outputs[0]

    def serialize_onnx(self, events: int = 1) -> bytes:
        """Return the contents of the file that `save` writes."""
        from onnx.helper import set_model_props

        from gatefit.backends.qonnx.export import convert_to_onnx
        from gatefit.readers.onnx.metadata import COLUMNS_KEY, encode_columns

        graph = self.graph
        model = convert_to_onnx(graph, self.name, self.row_axes, events)
        if self.columns or self.label_columns:
            entry = encode_columns(graph.inputs, self.columns, graph.outputs, self.label_columns)
            set_model_props(model, {COLUMNS_KEY: entry})
        return bytes(model.SerializeToString())

    def save(self, path: str | os.PathLike[str], events: int = 1) -> None:
        """Write the network to `path` as QONNX, with a batch size of `events`."""
        contents = self.serialize_onnx(events)
        write_file(Path(path), lambda stream: stream.write(contents))
