"""The distribution of the magnitudes of each layer's values on a few events."""

from typing import Any

import numpy as np

from gatefit.ir.arrays import Array
from gatefit.ir.evaluate import split_into_chunks
from gatefit.ir.graph import Graph
from gatefit.ir.indexed import is_indexed
from gatefit.ir.nested import iterate_nested_nodes, trace_nested_graph
from gatefit.ir.ops import Constant
from gatefit.ir.stream import compute_max_history_length
from gatefit.ir.views import View
from gatefit.passes.unroll_stream import unroll_stream

_MAX_SAMPLES, _MAX_CHANNELS, _MAX_SORTED_VALUES = 256, 8, 10_000
_MAX_EVENTS = 2000


def measure_magnitudes(graph: Graph, examples: list[Array], stream: bool) -> dict[str, Any]:
    """Return the count of `events` and, in `layers`, each one's minimum, quartiles and maximum magnitude.

    Zeros are excluded.
    """
    if stream:
        count, history_length = min(_MAX_SAMPLES, examples[0].shape[1]), compute_max_history_length(graph)
        graph = unroll_stream(graph, history_length + count)
        examples = [
            np.pad(x[:_MAX_CHANNELS, :count], ((0, 0), (history_length, 0), (0, 0))) for x in examples
        ]
    is_single_event = is_indexed(graph)
    events = (
        examples if is_single_event else next(split_into_chunks(graph, [x[:_MAX_EVENTS] for x in examples]))
    )
    values, statistics = trace_nested_graph(graph, events), {}
    results = {n.layer: n for n in iterate_nested_nodes(graph) if not isinstance(n.op, View | Constant)}
    for layer, node in results.items():
        if (sizes := np.abs(values[node][values[node] != 0])).size:
            subsample = np.sort(sizes[:: sizes.size // _MAX_SORTED_VALUES + 1])
            statistics[layer] = np.array(
                [sizes.min(), subsample[len(subsample) // 4], subsample[3 * len(subsample) // 4], sizes.max()]
            ).tolist()
    return {
        "events": 1 if is_single_event else len(events[0]) * (count if stream else 1),
        "layers": statistics,
    }
