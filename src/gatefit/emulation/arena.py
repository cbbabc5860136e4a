"""Rows of scratch memory, reused as soon as their values are dead so that a block stays in cache."""

import numpy as np

from gatefit.emulation.jit import LANES
from gatefit.errors import GatefitError
from gatefit.ir.arrays import Array

# A row is identified by its byte offset. Offsets are even, so the lowest bit marks a float64 row.
_DOUBLE = 1
_MAX_BYTES = 2**31 - 1


def is_double(rows: Array) -> Array:
    return np.asarray(rows & _DOUBLE, dtype=bool)


def get_byte_offsets(rows: Array) -> Array:
    """Return the byte offsets of `rows`, without the float64 marker."""
    return np.ascontiguousarray(rows & ~_DOUBLE, dtype=np.int32)


def locate_lanes(memory: Array, rows: Array, lane_count: int) -> tuple[Array, Array]:
    """Return `memory` viewed as the dtype of `rows`, and the indices of their first `lane_count` lanes.

    The indices have shape (lanes, *rows.shape).
    """
    words = memory.view(np.float64 if is_double(rows).any() else np.float32)
    return words, np.add.outer(np.arange(lane_count), get_byte_offsets(rows) // words.itemsize)


class Arena:
    """Allocates rows within one block of memory."""

    def __init__(self) -> None:
        self.size = 0
        self._free: dict[str, list[int]] = {"float32": [], "float64": []}
        self._constants: dict[float, int] = {}

    def reserve_rows(self, count: int, dtype: str) -> Array:
        """Return `count` rows that have never been used."""
        stride = LANES * np.dtype(dtype).itemsize
        start, self.size = self.size, self.size + count * stride
        if self.size > _MAX_BYTES:
            raise GatefitError(
                f"The model's tensors need at least {self.size:,} bytes of scratch memory, and the maximum "
                f"is {_MAX_BYTES:,}. Use smaller layers."
            )
        return np.arange(start + (dtype == "float64"), self.size, stride, dtype=np.int32)

    def allocate_rows(self, count: int, dtype: str) -> Array:
        """Return `count` rows, reusing released rows first."""
        free_rows = self._free[dtype]
        remaining_count = max(len(free_rows) - count, 0)
        reused = np.array(free_rows[remaining_count:], dtype=np.int32)
        del free_rows[remaining_count:]
        return np.concatenate([reused, self.reserve_rows(count - len(reused), dtype)])

    def release_rows(self, rows: Array) -> None:
        self._free["float64"] += rows[is_double(rows)].tolist()
        self._free["float32"] += rows[~is_double(rows)].tolist()

    def get_constant_rows(self, values: Array) -> Array:
        """Return a row for each of `values`. Equal constants share a row."""
        distinct, inverse = np.unique(values, return_inverse=True)
        for value in distinct.tolist():
            if value not in self._constants:
                is_float32 = abs(value) < 1e38 and float(np.float32(value)) == value
                self._constants[value] = int(self.reserve_rows(1, "float32" if is_float32 else "float64")[0])
        rows = np.array([self._constants[value] for value in distinct.tolist()], dtype=np.int32)
        return np.asarray(rows[inverse]).reshape(values.shape)

    def create_memory(self) -> Array:
        """Return new memory for one thread, aligned to a cache line and initialised with the constants."""
        raw = np.zeros(self.size + 64, dtype=np.uint8)
        aligned = raw[-raw.ctypes.data % 64 :][: self.size]
        for value, row in self._constants.items():
            start, dtype = row & ~_DOUBLE, np.dtype("float64" if row & _DOUBLE else "float32")
            aligned[start : start + LANES * dtype.itemsize].view(dtype)[:] = value
        return aligned
