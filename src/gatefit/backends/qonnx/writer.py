"""Build ONNX nodes whose shapes are all known. Axis 0 of every computed tensor indexes events or rows."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import TensorProto, helper, numpy_helper

from gatefit.ir.arrays import Shape, compress_broadcast_axes
from gatefit.readers.onnx.registry import QONNX_DOMAIN

FLOAT, INT64, BOOL = TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL
_OPSET, _IR_VERSION = 18, 10


@dataclass(frozen=True)
class OnnxValue:
    """An ONNX tensor.

    `rows` is the length of axis 0: an integer, the name of a dynamic dimension, or None for a constant.
    `origin` is the value of which this one is only a reshape or a cast.
    """

    name: str
    shape: Shape
    rows: int | str | None
    kind: int = FLOAT
    origin: OnnxValue | None = None
    row_axis: int = 0

    def build_value_info(self) -> onnx.ValueInfoProto:
        rows = () if self.rows is None else (self.rows,)
        lengths = (*self.shape[: self.row_axis], *rows, *self.shape[self.row_axis :])
        return helper.make_tensor_value_info(self.name, self.kind, lengths)


class OnnxWriter:
    """Collect the nodes and constants of an ONNX model. New nodes are named after `layer`."""

    def __init__(self, reserved: set[str]) -> None:
        self.layer = ""
        self._names = set(reserved)
        self._nodes: list[tuple[onnx.NodeProto, OnnxValue]] = []
        self._results: dict[str, OnnxValue] = {}
        self._constants: dict[tuple[int, Shape, bytes], tuple[TensorProto, OnnxValue]] = {}

    def _allocate_name(self, role: str) -> str:
        name = stem = f"{self.layer}/{role}".lstrip("/")
        if name in self._names:
            name = f"{stem}_{len(self._names)}"
        self._names.add(name)
        return name

    def add_constant(self, values: ArrayLike, kind: int = FLOAT, role: str = "constant") -> OnnxValue:
        array = np.asarray(values, helper.tensor_dtype_to_np_dtype(kind))
        if (key := (kind, array.shape, array.tobytes())) not in self._constants:
            value = OnnxValue(self._allocate_name(role), array.shape, None, kind)
            self._constants[key] = numpy_helper.from_array(array, value.name), value
        return self._constants[key][1]

    def add_node(
        self,
        op_type: str,
        *operands: OnnxValue | ArrayLike,
        shape: Shape | None = None,
        kind: int | None = None,
        rows: int | str | None = None,
        origin: OnnxValue | None = None,
        name: str = "",
        metadata: dict[str, str] | None = None,
        **attributes: Any,
    ) -> OnnxValue:
        """Add a node, or reuse an identical one, and return its output.

        `shape` defaults to the operands' broadcast shape, and `kind` to the last operand's element type.
        """
        inputs = [x if isinstance(x, OnnxValue) else self.add_constant(x) for x in operands]
        if (key := repr((op_type, name, [x.name for x in inputs], attributes, metadata))) in self._results:
            return self._results[key]
        result = self._results[key] = OnnxValue(
            name or self._allocate_name(op_type),
            np.broadcast_shapes(*(x.shape for x in inputs)) if shape is None else tuple(shape),
            rows or next((x.rows for x in inputs if x.rows), None),
            kind or inputs[-1].kind,
            origin,
        )
        domain = QONNX_DOMAIN if op_type == "Quant" else None
        node = helper.make_node(
            op_type, [x.name for x in inputs], [result.name], result.name, domain=domain, **attributes
        )
        helper.set_metadata_props(node, {"layer": self.layer, **(metadata or {})})
        self._nodes.append((node, result))
        return result

    def add_node_with_indices(
        self, op_type: str, x: OnnxValue, indices: ArrayLike, shape: Shape, **attributes: Any
    ) -> OnnxValue:
        """Add a node whose second operand is the INT64 constant `indices`."""
        return self.add_node(
            op_type, x, self.add_constant(indices, INT64), shape=shape, kind=x.kind, **attributes
        )

    def cast(self, x: OnnxValue, kind: int) -> OnnxValue:
        if x.origin and x.origin.kind == kind != x.kind:
            return x.origin
        return x if x.kind == kind else self.add_node("Cast", x, to=kind, kind=kind, origin=x)

    def skip_reshape(self, x: OnnxValue) -> OnnxValue:
        """Return the value that `x` is a reshape of, or else `x`."""
        return x.origin if x.origin and x.origin.kind == x.kind else x

    def reshape(self, x: OnnxValue, shape: Shape) -> OnnxValue:
        if (x := self.skip_reshape(x)).shape == tuple(shape):
            return x
        return self.add_node_with_indices(
            "Reshape", x, [x.rows if isinstance(x.rows, int) else -1, *shape], shape, origin=x
        )

    def transpose(self, x: OnnxValue, axes: ArrayLike) -> OnnxValue:
        order = np.asarray(axes).tolist()
        if order == sorted(order):
            return x
        return self.add_node(
            "Transpose", x, shape=tuple(x.shape[a] for a in order), perm=[0, *np.add(order, 1)]
        )

    def take(self, x: OnnxValue, indices: ArrayLike, axis: int) -> OnnxValue:
        shape = (*x.shape[:axis], *np.shape(indices), *x.shape[axis + 1 :])
        return self.add_node_with_indices("Gather", x, indices, shape, axis=axis + 1)

    def concat(self, operands: list[OnnxValue], axis: int) -> OnnxValue:
        first_shape, length = operands[0].shape, sum(operand.shape[axis] for operand in operands)
        return self.add_node(
            "Concat", *operands, shape=(*first_shape[:axis], length, *first_shape[axis + 1 :]), axis=axis + 1
        )

    def repeat_constant(self, values: ArrayLike, like: OnnxValue) -> OnnxValue:
        """Repeat the constant `values` for each event or row of `like`."""
        shape = np.shape(values)
        if isinstance(like.rows, int):
            initializer = self.add_constant(np.broadcast_to(values, (like.rows, *shape)))
            return OnnxValue(initializer.name, shape, like.rows)
        return self.expand(self.add_constant(compress_broadcast_axes(values)[None]), shape, like)

    def expand(self, x: OnnxValue, shape: Shape, like: OnnxValue) -> OnnxValue:
        """Broadcast `x` to `shape` and to the dynamic row count of `like`."""
        if (x.rows, x.shape) == (like.rows, shape):
            return x
        target = self.add_node("Shape", replace(like, rows=None), shape=(1,), kind=INT64, end=1)
        if shape:
            target = self.add_node(
                "Concat", target, self.add_constant(shape, INT64), shape=(1 + len(shape),), axis=0
            )
        return self.add_node("Expand", x, target, shape=shape, kind=x.kind, rows=like.rows)

    def build_model(self, name: str, inputs: list[OnnxValue], outputs: list[OnnxValue]) -> onnx.ModelProto:
        """Return the model, with only the nodes and constants that `outputs` depend on."""
        live_names, live_nodes = {x.name for x in outputs}, []
        for node, result in reversed(self._nodes):
            if result.name in live_names:
                live_names.update(node.input)
                live_nodes.append((node, result))
        live_nodes.reverse()
        initializers = [pair for pair in self._constants.values() if pair[1].name in live_names]
        graph = helper.make_graph(
            [node for node, _ in live_nodes],
            name,
            [x.build_value_info() for x in inputs],
            [x.build_value_info() for x in outputs],
            [tensor for tensor, _ in initializers],
            value_info=[x.build_value_info() for _, x in (*initializers, *live_nodes) if x not in outputs],
        )
        opsets = [helper.make_opsetid("", _OPSET)]
        opsets += [helper.make_opsetid(QONNX_DOMAIN, 1)] * any(node.domain for node in graph.node)
        return helper.make_model(graph, producer_name="gatefit", opset_imports=opsets, ir_version=_IR_VERSION)
