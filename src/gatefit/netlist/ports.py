"""The ports of a design: their formats, layout and timing."""

from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np

from gatefit.ir.arrays import ZERO_FRACTION, Array, Shape, to_python_ints
from gatefit.ir.formats import Format
from gatefit.ir.ops import WEIGHT_BITS

_WEIGHT_VECTORS = ("weight_address", "weight_data", "weight_result")
_WEIGHT_SCALARS = ("out_settling", "weight_write", "weight_read", "weight_done")
SCALAR_PORTS = ("clk", "rst", "in_valid", "in_ready", "out_valid", *_WEIGHT_SCALARS)
RESERVED_PORTS = (*SCALAR_PORTS, *_WEIGHT_VECTORS)
_FORMAT_KEYS = ("width", "fraction", "signed")
# Outputs share one format up to this width: constant bits cost nothing, and one format is easier to read.
_MAX_UNIFORM_WIDTH = 32


def compute_uniform_format(format: Format) -> Format:
    """Return one scalar format that represents every element of `format`."""
    return Format.from_bounds(format.fraction.max(), format.low.min(), format.high.max())


def select_output_format(format: Format) -> Format:
    """Return the uniform format if it has at most `_MAX_UNIFORM_WIDTH` bits, else `format`."""
    return uniform if (uniform := compute_uniform_format(format)).width <= _MAX_UNIFORM_WIDTH else format


class ElementRun(NamedTuple):
    """Consecutive elements with the same format, from bit `low` to bit `high`."""

    elements: str
    low: int
    high: int
    format: str


@dataclass(frozen=True, eq=False)
class Port:
    """A data port. `name` is its name in the model, and `port` its name in the HDL.

    The arrays have one entry per element of a beat. The tensor is transposed by `axes`, and then split into
    `beats` equal slices.
    """

    name: str
    port: str
    shape: Shape
    width: Array
    fraction: Array
    signed: Array
    axes: tuple[int, ...]
    beats: int

    @staticmethod
    def from_format(
        name: str, port: str, shape: Shape, format: Format, axes: tuple[int, ...] = (), beats: int = 1
    ) -> Port:
        """Create a port that represents `format`. With several beats, all elements share one format."""
        format = (compute_uniform_format(format) if beats > 1 else format).broadcast(shape)
        fraction = np.where(format.fraction == ZERO_FRACTION, 0, format.fraction)
        arrays = (
            array.reshape(beats, -1)[0] for array in (np.maximum(format.width, 1), fraction, format.signed)
        )
        return Port(
            name,
            port,
            shape,
            next(arrays),
            next(arrays),
            next(arrays),
            axes or tuple(range(len(shape))),
            beats,
        )

    @property
    def bits(self) -> int:
        return int(self.width.sum())

    @property
    def element_order(self) -> Array:
        """The flat indices of the elements in each beat."""
        return (
            np.arange(len(self.width) * self.beats)
            .reshape(self.shape)
            .transpose(self.axes)
            .reshape(self.beats, -1)
        )

    def list_element_runs(self) -> list[ElementRun]:
        formats = np.stack([self.width, self.fraction, self.signed], axis=1)
        starts = np.flatnonzero(np.diff(formats, axis=0, prepend=-1).any(axis=1)).tolist()
        bit_offsets, element_runs = [0, *np.cumsum(self.width).tolist()], []
        for start, stop in zip(starts, [*starts[1:], len(formats)]):
            width, fraction, signed = formats[start].tolist()
            label = f"element {start}" if stop == start + 1 else f"elements {start} to {stop - 1}"
            type_name = f"ap_{'' if signed else 'u'}fixed<{width},{width - fraction}>"
            element_runs.append(ElementRun(label, bit_offsets[start], bit_offsets[stop] - 1, type_name))
        return element_runs

    def pack_bits(self, values: Array) -> Array:
        """Convert rows of one beat's values to a (rows, bits) array of 0 and 1, least significant
        bit first.
        """
        scaled = np.ldexp(values, self.fraction.astype(np.int32))
        integers = scaled.astype(np.int64) if self.width.max() < 64 else to_python_ints(scaled)
        element = np.repeat(np.arange(len(self.width)), self.width)
        bit = np.arange(self.bits) - (np.cumsum(self.width) - self.width)[element]
        return np.asarray((integers[:, element] >> bit.astype(integers.dtype)) & 1, dtype=np.uint8)

    def to_dict(self) -> dict[str, Any]:
        def to_scalar_or_list(values: Array) -> Any:
            return values[0].item() if np.all(values == values[0]) else values.tolist()

        order = {"axes": list(self.axes)} if list(self.axes) != sorted(self.axes) else {}
        formats = {key: to_scalar_or_list(getattr(self, key)) for key in _FORMAT_KEYS}
        return {
            "name": self.name,
            "port": self.port,
            "shape": list(self.shape),
            "beats": self.beats,
            **order,
            **formats,
        }

    @staticmethod
    def from_dict(metadata: dict[str, Any]) -> Port:
        shape, beats = tuple(metadata["shape"]), metadata["beats"]
        arrays = (np.broadcast_to(metadata[key], int(np.prod(shape)) // beats) for key in _FORMAT_KEYS)
        axes = tuple(metadata.get("axes", range(len(shape))))
        return Port(
            metadata["name"], metadata["port"], shape, next(arrays), next(arrays), next(arrays), axes, beats
        )


@dataclass(frozen=True)
class WeightPort:
    """The port for loading weights. An address is a channel in the high bits and an index in the low bits.

    The index `words` commits the weight set. The next `settling` results are then suppressed.
    """

    channels: int
    words: int
    settling: int

    @property
    def index_bits(self) -> int:
        return self.words.bit_length()

    @property
    def channel_bits(self) -> int:
        return max((self.channels - 1).bit_length(), 1)

    @property
    def input_widths(self) -> dict[str, int]:
        address = self.index_bits + self.channel_bits
        return {"weight_write": 1, "weight_read": 1, "weight_address": address, "weight_data": WEIGHT_BITS}

    @property
    def output_widths(self) -> dict[str, int]:
        return {"out_settling": 1, "weight_done": 1, "weight_result": WEIGHT_BITS}


@dataclass(frozen=True)
class Interface:
    """The external interface of a design.

    Without stalls, input beats are `spacing` cycles apart, and output beat k follows the first input beat by
    `stages + output_ticks[k]` cycles.
    """

    top: str
    inputs: list[Port]
    outputs: list[Port]
    stages: int
    interval: int = 1
    spacing: int = 1
    output_ticks: tuple[int, ...] = (0,)
    reset_cycles: int = 0
    channels: int = 1
    weights: WeightPort | None = None

    @property
    def latency(self) -> int:
        return self.stages + self.output_ticks[0]

    @property
    def beats(self) -> int:
        return max(port.beats for port in self.inputs)

    @property
    def input_widths(self) -> dict[str, int]:
        """The width of each input port except the clock."""
        data = {port.port: port.bits for port in self.inputs}
        return {"rst": 1, "in_valid": 1, **data, **(self.weights.input_widths if self.weights else {})}

    @property
    def output_widths(self) -> dict[str, int]:
        data = {port.port: port.bits for port in self.outputs}
        return {"in_ready": 1, "out_valid": 1, **data, **(self.weights.output_widths if self.weights else {})}

    def to_dict(self) -> dict[str, Any]:
        ports = {key: [port.to_dict() for port in getattr(self, key)] for key in ("inputs", "outputs")}
        return vars(self) | ports | {"weights": self.weights and asdict(self.weights)}

    @staticmethod
    def from_dict(metadata: dict[str, Any]) -> Interface:
        ports = {key: [Port.from_dict(port) for port in metadata[key]] for key in ("inputs", "outputs")}
        weights = metadata["weights"] and WeightPort(**metadata["weights"])
        parsed_fields: dict[str, Any] = {
            **ports,
            "weights": weights,
            "output_ticks": tuple(metadata["output_ticks"]),
        }
        return Interface(**metadata | parsed_fields)
