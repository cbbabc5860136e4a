"""Separation of the bulk of a distribution from its outliers and sentinels."""

import numpy as np

from gatefit.ir.arrays import Array, to_float64
from gatefit.ir.classes import EquivalenceClasses

_MAX_SAMPLES_PER_CLASS = 4000
_MAX_ENTRIES = 4_000_000
_MIN_SEED_COUNT = 10


def find_bulk_interval(
    values: Array, classes: EquivalenceClasses, seed_ratio: float, width: float
) -> tuple[Array, Array]:
    """Return the lower and upper end of the bulk of each element's class.

    The bulk starts as the `seed_ratio` of the distinct values nearest to their median. It then grows for as
    long as the next value lies within `width` times its RMS distance from that median. A repeated value
    counts once, so a sentinel is an outlier however frequent it is.
    """
    rows = values.reshape(len(values), -1)[:: values.size // _MAX_ENTRIES + 1]
    labels = classes.labels.ravel()
    sizes, order = np.bincount(labels, minlength=classes.count), np.argsort(labels, kind="stable")
    low, high = np.zeros((2, classes.count))
    for size in np.unique(sizes[sizes > 0]):
        members = order[sizes[labels[order]] == size].reshape(-1, size)
        samples = to_float64(rows[:, members.T]).reshape(-1, len(members))
        if len(samples) > _MAX_SAMPLES_PER_CLASS:
            samples = samples[np.random.default_rng(0).integers(len(samples), size=_MAX_SAMPLES_PER_CLASS)]
        median, radius = _grow_bulk(np.sort(samples, axis=0), seed_ratio, width)
        low[sizes == size], high[sizes == size] = median - radius, median + radius
    return low[classes.labels], high[classes.labels]


def _grow_bulk(ordered: Array, seed_ratio: float, width: float) -> tuple[Array, Array]:
    """Return the median and the radius of the bulk of each sorted column."""
    columns = np.arange(ordered.shape[1])
    is_distinct = np.diff(ordered, axis=0, prepend=np.nan) != 0
    counts = is_distinct.sum(axis=0)
    median = ordered[(is_distinct.cumsum(axis=0) >= (counts + 1) // 2).argmax(axis=0), columns]
    distances = np.sort(np.where(is_distinct, np.abs(ordered - median), np.inf), axis=0)
    ranks = np.arange(1, len(ordered) + 1)[:, None]
    radii = width * np.sqrt((distances**2).cumsum(axis=0) / ranks)
    seed_counts = np.maximum(np.ceil(seed_ratio * counts), np.minimum(_MIN_SEED_COUNT, counts // 2 + 1))
    has_gap = np.vstack([distances[1:] > radii[:-1], np.ones((1, len(columns)), bool)])
    last = (has_gap & (ranks >= seed_counts)).argmax(axis=0)
    # A column with one distinct value has no dispersion, and so no outliers.
    return median, np.where(counts > 1, radii[last, columns], np.inf)
