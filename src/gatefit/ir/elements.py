"""The per-element constants of an element-wise operation."""

from dataclasses import replace

import numpy as np

from gatefit.ir.arrays import Array, compress_broadcast_axes
from gatefit.ir.graph import Node, Op
from gatefit.ir.ops import Requantize, Rescale, Table, Threshold


def _find_edge_row_indices(op: Threshold) -> Array:
    rows = op.edges.reshape(-1, op.edges.shape[-1])
    _, first_indices, inverse_indices = np.unique(rows, axis=0, return_index=True, return_inverse=True)
    return np.asarray(first_indices[inverse_indices]).reshape(op.edges.shape[:-1])


def get_element_constants(op: Op) -> list[Array]:
    """Return the constants of `op` as arrays that broadcast over its result.

    Elements that are equal in all of them compute the same function.
    """
    match op:
        case Rescale(scale, offset, divisor):
            return [scale, offset, divisor]
        case Requantize(format):
            return [format.fraction, format.low, format.high]
        case Table(_, fraction, origin):
            return [fraction, origin]
        case Threshold():
            return [_find_edge_row_indices(op)]
    return [np.zeros(())]


def restrict_op_to_elements(node: Node, elements: Array) -> Op:
    """Return the operation of `node` for a vector of the elements at the flat indices `elements`."""

    def select_elements(values: Array) -> Array:
        return compress_broadcast_axes(np.broadcast_to(values, node.shape).ravel()[elements])

    match op := node.op:
        case Rescale():
            return Rescale(*map(select_elements, get_element_constants(op)))
        case Requantize(format):
            return replace(op, format=format.map(select_elements))
        case Table(entries):
            return Table(entries, *map(select_elements, get_element_constants(op)))
        case Threshold(edges):
            return Threshold(edges.reshape(-1, edges.shape[-1])[select_elements(_find_edge_row_indices(op))])
    return op
