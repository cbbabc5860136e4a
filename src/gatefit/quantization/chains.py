"""Tensors that are a known element-wise function of one fixed-point tensor, their root.

Scales, batch norm and activations after an integer sum are represented in this form, in exact arithmetic,
until a quantiser converts them to integers.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from gatefit.ir.arrays import Array, to_float64
from gatefit.ir.classes import EquivalenceClasses
from gatefit.ir.graph import Node
from gatefit.ir.ops import Add, Constant, Function, Max, Multiply, Rescale, Select
from gatefit.ir.views import View

# Maps (root values, class indices) to the tensor's values: floats, or fractions if given fractions.
Curve = Callable[[Array, Array], Array]


def to_fractions(values: Array | float) -> Array:
    """Return `values` as an object array of exact `Fraction`s."""
    return np.asarray(np.frompyfunc(Fraction, 1, 1)(values), dtype=object)


def _cast_like(x: Array, values: Array) -> Array:
    return to_fractions(values) if x.dtype == object else to_float64(values)


@dataclass(frozen=True, eq=False)
class Chain:
    """An element-wise function `curve` of `root`, with separate parameters for each of `classes`.

    If the function is affine, `line` has each class's scale and offset as fractions.
    """

    root: Node
    classes: EquivalenceClasses
    curve: Curve
    line: tuple[Array, Array] | None = None

    @staticmethod
    def build_linear(root: Node, classes: EquivalenceClasses, scale: Array, offset: Array) -> Chain:
        """Return the chain `root * scale + offset`, with a scale and an offset for each class."""
        rounded = to_float64(scale), to_float64(offset)

        def evaluate_curve(x: Array, class_indices: Array) -> Array:
            scales, offsets = (scale, offset) if x.dtype == object else rounded
            return np.asarray(x * scales[class_indices] + offsets[class_indices])

        return Chain(root, classes, evaluate_curve, (scale, offset))

    @staticmethod
    def build_identity(root: Node) -> Chain:
        return Chain.build_linear(
            root, EquivalenceClasses(np.broadcast_to(0, root.shape), 1), *to_fractions(np.array([[1], [0]]))
        )

    @staticmethod
    def build_constant(values: Array, layer: str) -> Chain:
        classes, (distinct,) = EquivalenceClasses.from_keys(values.shape, values)
        zeros = Node(Constant(np.zeros(values.shape)), (), layer)
        return Chain.build_linear(zeros, classes, to_fractions(0 * distinct), to_fractions(distinct))


def propagate_through_view(view: Node, chains: Sequence[Chain]) -> Chain:
    """Return the chain of a view, given the `chains` of its operands."""
    assert isinstance(view.op, View)
    starts = np.cumsum([0, *(chain.classes.count for chain in chains)])
    labels = view.op.apply_to_tensors(
        *(
            chain.classes.labels + start if start else chain.classes.labels
            for chain, start in zip(chains, starts)
        )
    )
    root, classes = (
        view.with_operands(chain.root for chain in chains),
        EquivalenceClasses(labels, int(starts[-1])),
    )
    if len(chains) == 1:
        return Chain(root, classes, chains[0].curve, chains[0].line)
    if all(lines := [chain.line for chain in chains]):
        return Chain.build_linear(
            root, classes, *(np.concatenate(coefficients) for coefficients in zip(*lines))
        )

    def evaluate_curve(x: Array, class_indices: Array) -> Array:
        result = np.empty_like(x)
        for chain, start, stop in zip(chains, starts, starts[1:]):
            is_member = (start <= class_indices) & (class_indices < stop)
            result[is_member] = chain.curve(x[is_member], class_indices[is_member] - start)
        return result

    return Chain(root, classes, evaluate_curve)


def propagate_through_elementwise(node: Node, chains: Sequence[Chain]) -> Chain | None:
    """Return the chain of an element-wise node, given the `chains` of its operands.

    Return None unless all non-constant operands have one root, and the operation drops no bits.
    """
    op = node.op
    roots = {chain.root for chain in chains if not isinstance(chain.root.op, Constant)}
    if len(roots) != 1 or not isinstance(op, Rescale | Add | Multiply | Max | Select | Function):
        return None
    (root,) = roots
    if root.shape != node.shape:
        return None
    coefficients = (op.scale, op.divisor, op.offset) if isinstance(op, Rescale) else ()
    classes, keys = EquivalenceClasses.from_keys(
        node.shape, *(chain.classes.labels for chain in chains), *coefficients
    )
    if coefficients and (line := chains[0].line):
        operand_classes, scale, divisor, offset = keys[0], *map(to_fractions, keys[1:])
        return Chain.build_linear(
            root,
            classes,
            line[0][operand_classes] * scale / divisor,
            line[1][operand_classes] * scale / divisor + offset,
        )

    def evaluate_curve(x: Array, class_indices: Array) -> Array:
        operands = [
            chain.curve(x, operand_classes[class_indices]) for chain, operand_classes in zip(chains, keys)
        ]
        if coefficients:
            scale, divisor, offset = (_cast_like(x, key[class_indices]) for key in keys[1:])
            return np.asarray(operands[0] * scale / divisor + offset)
        result = op.apply(*operands)
        return (
            _cast_like(x, np.nan_to_num(result, posinf=1e300, neginf=-1e300))
            if isinstance(op, Function)
            else result
        )

    return Chain(root, classes, evaluate_curve)
