"""Lookup tables that replace the functions of a trained network."""

from functools import lru_cache

import numpy as np

from gatefit.ir.arrays import Array, to_float64
from gatefit.ir.formats import Format
from gatefit.ir.graph import Node
from gatefit.ir.ops import Function, Requantize, Table

_SAMPLE_COUNT, _EXTRA_RESULT_BITS = 513, 1
# An entry may be this many times the largest observed result, which matters near a pole.
_MAX_GROWTH = 4


def choose_table_format(op: Function, low: float, high: float, bits: int) -> tuple[int, int, int]:
    """Return (operand fraction bits, first code, result fraction bits) for operands from `low` to `high`."""
    observed = np.nan_to_num(
        op.apply(np.clip(np.linspace(low, high, _SAMPLE_COUNT), *op.domain)), posinf=0, neginf=0
    )
    integer_bits = int(np.frexp(0.999 * np.abs(observed).max() or 1)[1])
    ends = np.clip([low * (2 if low < 0 else 0.5), high * (2 if high > 0 else 0.5)], *op.domain)
    for _ in range(2):
        # Where the function is constant, the table's end entries cover all operands beyond them.
        points = np.linspace(ends[0], ends[1], _SAMPLE_COUNT)
        values = np.nan_to_num(op.apply(points), posinf=0, neginf=0)
        first, last = (
            int((np.abs(v - v[0]) > 2.0 ** (integer_bits - bits)).argmax()) for v in (values, values[::-1])
        )
        ends = np.sort(points[[max(first - 1, 0), min(-last, -1)]])
    fraction = bits - int(np.frexp(0.98 * np.ptp(ends) or 1)[1])
    first = int(np.floor(ends.mean() * 2.0**fraction)) - 2 ** (bits - 1)
    if ends[0] >= 0:
        first = int(np.floor(ends[0] * 2.0**fraction))
    elif ends[1] <= 0:
        first = 1 - 2**bits + int(np.floor(ends[1] * 2.0**fraction))
    elif abs(first + 2 ** (bits - 1)) < 2**bits / 8:
        first = -(2 ** (bits - 1))
    return fraction, first, bits + _EXTRA_RESULT_BITS - integer_bits


@lru_cache(maxsize=4096)
def compute_table_entries(op: Function, table_format: tuple[int, ...], bits: int) -> Array:
    """Return the rounded values of `op` at the midpoint of each operand step."""
    fraction, first_code, result_fraction = table_format
    values = np.nan_to_num(
        op.apply(np.clip((first_code + 0.5 + np.arange(2**bits)) * 2.0**-fraction, *op.domain))
    )
    max_code = _MAX_GROWTH * 2 ** (bits + _EXTRA_RESULT_BITS)
    values = np.clip(values, -max_code * 2.0**-result_fraction, max_code * 2.0**-result_fraction)
    return to_float64(np.ldexp(np.rint(np.ldexp(values, result_fraction)), -result_fraction))


def build_table_node(x: Node, layer: str, entries: Array, table_format: tuple[int, ...]) -> Node:
    """Return a node that quantizes `x` to an address and looks it up in `entries`."""
    fraction, first_code, _ = table_format
    address = Format.from_bounds(
        fraction, first_code * 2.0**-fraction, (first_code + len(entries) - 1) * 2.0**-fraction
    )
    return Node(Requantize(address), (x,), layer).append_op(
        Table(entries, np.array(fraction), np.array(-first_code))
    )
