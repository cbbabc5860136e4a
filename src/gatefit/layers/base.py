"""Node construction: the current layer name, and constant folding."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
from numpy.typing import ArrayLike

from gatefit.errors import GatefitError
from gatefit.ir.arrays import Array, Shape, to_float64
from gatefit.ir.graph import Node, Op
from gatefit.ir.ops import Constant, Input

type Tensor = Node | Array
type Operand = Tensor | float

_layer_name: ContextVar[str] = ContextVar("layer", default="")


@contextmanager
def layer(name: str) -> Iterator[None]:
    """Set `name` as the layer name of the nodes and errors that are created in this context."""
    token = _layer_name.set(name)
    try:
        yield
    finally:
        _layer_name.reset(token)


def current_layer() -> str:
    """Return the name that the innermost `layer` context set."""
    return _layer_name.get()


def refuse(reason: str) -> GatefitError:
    """Return an error that names the current layer. `reason` continues the sentence and gives the remedy."""
    return GatefitError(f"Layer {_layer_name.get()!r} {reason}")


def finite(values: ArrayLike) -> Array:
    """Return `values` as float64, or raise an error if any is NaN or infinite."""
    array = to_float64(values)
    if not np.isfinite(array).all():
        raise refuse(
            "has a NaN or infinite weight. Its training probably diverged: export a valid checkpoint."
        )
    return array


def tensor(x: Operand) -> Tensor:
    """Return a node unchanged, and any other operand as an array."""
    return x if isinstance(x, Node) else np.asarray(x)


def as_node(x: Operand) -> Node:
    """Return a node unchanged, and any other operand as a `Constant` node."""
    return x if isinstance(x, Node) else Node(Constant(finite(x)), (), _layer_name.get())


def model_input(name: str, shape: Shape) -> Node:
    """Return an `Input` node with the event shape `shape`."""
    return Node(Input(shape), (), name)


def make(op: Op, *operands: Operand) -> Tensor:
    """Return a node for `op`, or its constant-folded result if all `operands` are constant."""
    if any(isinstance(operand, Node) for operand in operands):
        return Node(op, tuple(as_node(operand) for operand in operands), _layer_name.get())
    return op.apply(*(np.asarray(operand)[None] for operand in operands))[0, ...]
