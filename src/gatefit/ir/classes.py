"""Equivalence classes of a tensor's elements, such as one channel at every position."""

from dataclasses import dataclass

import numpy as np

from gatefit.ir.arrays import Array, Shape, compress_broadcast_axes, to_float64
from gatefit.ir.formats import Format


@dataclass(frozen=True, eq=False)
class EquivalenceClasses:
    """A partition of a tensor's elements into `count` classes, of which some may be empty.

    `labels` has the tensor's shape and holds the class index of each element.
    """

    labels: Array
    count: int

    @staticmethod
    def from_keys(shape: Shape, *keys: Array) -> tuple[EquivalenceClasses, list[Array]]:
        """Group the elements that are equal in every key. Also return each key's value for each class."""
        compressed_keys = np.broadcast_arrays(
            *(compress_broadcast_axes(np.broadcast_to(key, shape)) for key in keys)
        )
        rows = np.stack([to_float64(key).ravel() for key in compressed_keys], axis=1)
        _, first_indices, labels = np.unique(rows, axis=0, return_index=True, return_inverse=True)
        classes = EquivalenceClasses(
            np.broadcast_to(labels.reshape(compressed_keys[0].shape), shape), len(first_indices)
        )
        return classes, [key.ravel()[first_indices] for key in compressed_keys]

    def expand_to_elements(self, values: Array) -> Array:
        """Convert one value per class to an array that broadcasts over the tensor."""
        return compress_broadcast_axes(
            np.broadcast_to(values, self.count)[compress_broadcast_axes(self.labels)]
        )

    def sum(self, values: Array | float) -> Array:
        return np.bincount(
            self.labels.ravel(), np.broadcast_to(values, self.labels.shape).ravel(), self.count
        )

    def mean(self, values: Array) -> Array:
        return to_float64(self.sum(values) / np.maximum(self.sum(1.0), 1))

    def max(self, values: Array) -> Array:
        values = np.broadcast_to(values, self.labels.shape)
        maxima = np.full(self.count, values.min())
        np.maximum.at(maxima, self.labels.ravel(), values.ravel())
        return maxima

    def min(self, values: Array) -> Array:
        return -self.max(-values)

    def compute_format_hull(self, format: Format) -> Format:
        """Return, for each class, a format that represents all its elements."""
        return Format(self.max(format.fraction), self.min(format.low), self.max(format.high))
