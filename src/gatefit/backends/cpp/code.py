"""C++ source generation: integer types, strided arrays, constants and loops."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from gatefit.ir.arrays import Array, Shape, compress_broadcast_axes, count_fraction_bits, to_float64
from gatefit.ir.formats import Format

_LITERALS_PER_LINE = 16
_UNROLLED_LOOP_LENGTHS = (2, 3, 5, 6, 7)


def select_integer_type(bound: float, fraction: int, min_bits: int = 32) -> str:
    """Return the narrowest type of at least `min_bits` bits for multiples of 2**-fraction up to `bound`."""
    bits = max(math.frexp(bound * (1 + 2.0**-30))[1] + fraction + 1 if bound else 0, min_bits)
    return next((f"i{width}" for width in (16, 32, 64) if bits <= width), f"Wide<{-(-bits // 32)}>")


def find_max_fraction(fractions: Array, used: Array) -> int:
    """Return the maximum of `fractions` where `used` is true, or 0 if it is true nowhere."""
    return int(np.where(used, fractions, np.min(fractions)).max()) if np.any(used) else 0


def find_exact_fraction(values: Array) -> int:
    """Return the fewest fraction bits that represent all `values` exactly."""
    return find_max_fraction(count_fraction_bits(values), values != 0)


def format_shift(value: str, count: int) -> str:
    """Return the expression for `value` times 2**count."""
    return f"up({value}, {count})" if count > 0 else f"({value} >> {-count})" if count else value


def format_literals(values: Array, type: str) -> list[str]:
    if type == "double":
        return [value.hex() if value % 1 else repr(value) for value in values.tolist()]
    if type.startswith("i"):
        return list(map(str, values.astype(np.int64).tolist()))
    shifts = np.maximum(np.frexp(values)[1] - 53, 0).tolist()
    return [f"{type}({int(value) >> shift}) << {shift}" for value, shift in zip(values.tolist(), shifts)]


def compute_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class CppTensor:
    """A strided view of a C++ array of integers in units of 2**-fraction.

    `bound` is an upper bound on the magnitude of the real values. `start` has the terms of the first
    element's index.
    """

    array: str
    type: str
    shape: Shape
    strides: Shape
    fraction: int = 0
    bound: float = 0.0
    start: tuple[str, ...] = ()

    @property
    def element(self) -> str:
        """The current element inside `CodeBuilder.emit_element_loops`, over any shape that this one
        broadcasts to.
        """
        axes = zip(self.shape[::-1], self.strides[::-1])
        terms = [
            _format_index_term(f"i{axis}", stride)
            for axis, (n, stride) in enumerate(axes)
            if n > 1 and stride
        ]
        return f"{self.array}[{' + '.join([*self.start, *terms[::-1]]) or 0}]"

    def format_read(self, type: str, fraction: int | None = None) -> str:
        """Return the expression for the current element, cast to `type` and shifted to `fraction`
        if given.
        """
        value = self.element if type == self.type else f"{type}({self.element})"
        return value if fraction is None else format_shift(value, fraction - self.fraction)

    def slice_axis(self, axis: int, index: int | str, shape: Shape = (), steps: Shape = ()) -> CppTensor:
        """Return a view that starts at `index` on `axis`, and replaces that axis by axes of `shape`.

        `steps` has the stride of each new axis, in elements of the replaced axis.
        """
        stride = self.strides[axis]
        term = str(index * stride) if isinstance(index, int) else _format_index_term(index, stride)
        return replace(
            self,
            shape=(*self.shape[:axis], *shape, *self.shape[axis + 1 :]),
            strides=(*self.strides[:axis], *(step * stride for step in steps), *self.strides[axis + 1 :]),
            start=(*self.start, term) if index and stride else self.start,
        )

    def try_reshape(self, shape: Shape) -> CppTensor | None:
        """Return a view with `shape`, or None if that requires a copy."""
        sizes = [n for n in self.shape if n > 1]
        strides = [stride for n, stride in zip(self.shape, self.strides) if n > 1]
        if tuple(strides) == compute_strides(tuple(sizes)):
            return replace(self, shape=shape, strides=compute_strides(shape))
        if sizes == [n for n in shape if n > 1]:
            return replace(self, shape=shape, strides=tuple(strides.pop(0) if n > 1 else 0 for n in shape))
        return None


def _format_index_term(index: str, stride: int) -> str:
    return index if stride == 1 else f"{index} * {stride}"


class CodeBuilder:
    """Collect the constants, members and method bodies of one C++ class. Statements go to the
    current method.
    """

    def __init__(self) -> None:
        self.members: list[str] = []
        self.methods: dict[str, list[str]] = {}
        self.layers: list[str] = []
        self._constants: dict[tuple[str, bytes], tuple[str, Array]] = {}
        self._lines: list[str] = []
        self._depth = self._count = 0

    def allocate_name(self, stem: str) -> str:
        self._count += 1
        return f"{stem}{self._count}"

    def add_lines(self, *lines: str) -> None:
        self._lines += ["  " * self._depth + line for line in lines]

    @contextmanager
    def open_method(self, name: str) -> Iterator[None]:
        saved_state = self._lines, self._depth
        self._lines, self._depth = self.methods.setdefault(name, []), 0
        yield
        self._lines, self._depth = saved_state

    @contextmanager
    def open_block(self, head: str) -> Iterator[None]:
        self.add_lines(f"{head} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.add_lines("}")

    @contextmanager
    def open_loop(self, count: int | str, stem: str = "k") -> Iterator[str]:
        index, type = self.allocate_name(stem), "int" if isinstance(count, int) else "std::size_t"
        with self.open_block(f"for ({type} {index} = 0; {index} < {count}; ++{index})"):
            yield index

    def emit_element_loops(self, shape: Shape, *lines: str) -> None:
        """Emit loops that execute `lines` for every element of `shape`. The lines use `CppTensor.element`."""
        loops = [f"for (int i{k} = 0; i{k} < {n}; ++i{k})" for k, n in enumerate(shape[::-1]) if n > 1]
        if loops and next(n for n in shape[::-1] if n > 1) in _UNROLLED_LOOP_LENGTHS:
            loops[0] = f"GATEFIT_UNROLL {loops[0]}"
        with self.open_block(" ".join(loops[::-1])):
            self.add_lines(*lines)

    def emit_copy(self, target: CppTensor, source: CppTensor) -> None:
        """Copy `source` to `target`. Each value must be a multiple of the target's step, and within its
        bound.
        """
        fraction = max(target.fraction, source.fraction)
        type = select_working_type(fraction, [source, target])
        self.emit_element_loops(
            target.shape, format_store(target, source.format_read(type), source.fraction, type)
        )

    def allocate_buffer(self, shape: Shape, fraction: int, bound: float, padding: int = 0) -> CppTensor:
        name, type = self.allocate_name("t"), select_integer_type(bound, fraction, 16)
        self.members.append(f"{type} {name}[{math.prod(shape) + padding}];")
        return CppTensor(name, type, shape, compute_strides(shape), fraction, bound)

    def allocate_for_format(self, format: Format, shape: Shape) -> CppTensor:
        magnitude = format.magnitude
        return self.allocate_buffer(
            shape, find_max_fraction(format.fraction, magnitude > 0), float(magnitude.max())
        )

    def add_table(self, codes: ArrayLike, type: str) -> CppTensor:
        """Add an array of constants, which must be integers unless `type` is double."""
        values = to_float64(codes)
        name, _ = self._constants.setdefault(
            (type, values.tobytes()), (self.allocate_name("c"), values.ravel())
        )
        return CppTensor(name, type, values.shape, compute_strides(values.shape))

    def add_exact_table(self, values: Array, fraction: int | None = None) -> CppTensor:
        """Add a table of `values` in fixed point, by default with the fewest fraction bits that are exact."""
        fraction, bound = (
            find_exact_fraction(values) if fraction is None else fraction,
            float(np.abs(values).max()),
        )
        table = self.add_table(np.ldexp(values, fraction), select_integer_type(bound, fraction, 16))
        return replace(table, fraction=fraction, bound=bound)

    def format_constant(self, codes: ArrayLike, type: str) -> str:
        """Return the element expression of a broadcast table of `codes`, or a literal if all are equal."""
        values = compress_broadcast_axes(to_float64(codes))
        if values.size > 1:
            return self.add_table(values, type).element
        (text,) = format_literals(values.ravel(), type)
        return f"{type}({text})" if type not in ("i32", "double") else text

    def format_element_shift(self, value: str, counts: Array) -> str:
        """Return the expression for `value` times 2**counts, where `counts` broadcasts. No set bit may be
        dropped.
        """
        max_count = int(counts.max())
        if max_count == counts.min():
            return format_shift(value, max_count)
        if counts.min() >= 0:
            return f"up({value}, {self.format_constant(counts, 'i32')})"
        return (
            f"({format_shift(value, max(max_count, 0))} "
            f">> {self.format_constant(max(max_count, 0) - counts, 'i32')})"
        )

    def get_saturation_flag(self, layer: str) -> str:
        if layer not in self.layers:
            self.layers.append(layer)
        return f"saturated[{self.layers.index(layer)}]"

    def declare_constants(self) -> Iterator[str]:
        for (type, _), (name, values) in self._constants.items():
            words = format_literals(values, type)
            rows = (
                ", ".join(words[i : i + _LITERALS_PER_LINE]) for i in range(0, len(words), _LITERALS_PER_LINE)
            )
            yield f"inline constexpr {type} {name}[] = {{" + ",\n  ".join(rows) + "};"


def select_working_type(fraction: int, tensors: Sequence[CppTensor], bound: float = 0.0) -> str:
    """Return a type that holds `tensors` and `bound` with `fraction` fraction bits, and the shifts between
    them.
    """
    return select_integer_type(max(bound, *(max(x.bound, 2.0**-x.fraction) for x in tensors)), fraction)


def format_store(target: CppTensor, value: str, fraction: int, type: str) -> str:
    """Return the statement that assigns `value`, of the given `fraction` and `type`, to an element of
    `target`.
    """
    value = format_shift(value, target.fraction - fraction)
    return f"{target.element} = {value if type == target.type else f'{target.type}({value})'};"
