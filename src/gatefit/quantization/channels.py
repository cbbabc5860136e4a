"""The channels of a model's outputs: the sets of elements over which an error is pooled."""

from collections.abc import Sequence

import numpy as np

from gatefit.ir.arrays import Array, Shape, to_float64
from gatefit.ir.classes import EquivalenceClasses
from gatefit.ir.graph import Graph
from gatefit.quantization.format_classes import find_format_classes

# Elements whose interquartile ranges differ by this factor never share a channel.
_MAX_DISPERSION_RATIO = 4
_MAX_QUANTILE_EVENTS = 500


def is_probability(y: Array) -> bool:
    """Return whether `y` lies in [0, 1] and its maximum exceeds 0.5."""
    return bool(y.min() >= 0 and 0.5 < y.max() <= 1)


def find_last_axis_channels(shape: Shape) -> EquivalenceClasses:
    """Return one channel for each index on the last axis of `shape`."""
    count = shape[-1] if shape else 1
    return EquivalenceClasses(np.broadcast_to(np.arange(count) if shape else 0, shape), count)


def find_channels(
    graph: Graph, outputs: Sequence[Array], along_time: bool = False
) -> list[EquivalenceClasses]:
    """Return each output's channels, given its values. With `along_time`, the first axis is pooled.

    Elements share a channel if the same weights compute them, on whichever axes they lie, if they have one
    index on the last axis, and if their interquartile ranges are similar.
    """
    if all(y.ndim <= 2 for y in outputs):
        return [find_last_axis_channels(y.shape[1:]) for y in outputs]
    classes, channels = find_format_classes(graph, along_time, by_constants=True), []
    for node, y in zip(graph.outputs.values(), outputs):
        if along_time or node.ndim < 2:
            shape = node.shape[along_time:]
            channels.append(
                EquivalenceClasses.from_keys(node.shape, np.arange(np.prod(shape)).reshape(shape))[0]
            )
            continue
        channels.append(_split_channels(classes[node], y))
    return channels


def _split_channels(weight_classes: EquivalenceClasses, y: Array) -> EquivalenceClasses:
    """Split classes by last-axis index and by interquartile range. Constant elements join the widest one."""
    dispersions = np.ptp(np.quantile(y[:_MAX_QUANTILE_EVENTS], [0.25, 0.75], axis=0), axis=0)
    widest, is_varying = weight_classes.max(dispersions)[weight_classes.labels], dispersions > 0
    ratios = np.divide(
        widest, dispersions, out=np.ones(dispersions.shape), where=is_varying & (not is_probability(y))
    )
    columns = np.arange(y.shape[-1])
    widest_columns = weight_classes.max(np.where(dispersions == widest, columns, 0))[weight_classes.labels]
    levels = np.floor(np.log(ratios) / np.log(_MAX_DISPERSION_RATIO))
    return EquivalenceClasses.from_keys(
        dispersions.shape, weight_classes.labels, levels, np.where(is_varying, columns, widest_columns)
    )[0]


def average_by_channel(values: Array, channels: EquivalenceClasses) -> Array:
    """Reduce the last axis of `values`, which has the flattened elements, to the mean of each channel."""
    labels = channels.labels.ravel()
    if np.array_equal(labels, np.arange(channels.count)):
        return to_float64(values)
    sizes = np.bincount(labels, minlength=channels.count)
    ordered = to_float64(values)[..., np.argsort(labels, kind="stable")]
    return to_float64(np.add.reduceat(ordered, sizes.cumsum() - sizes, axis=-1) / sizes)
