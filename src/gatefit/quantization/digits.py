"""Rounding of a column of weights to few signed digits.

Each rounding error is compensated in the weights not yet rounded. The Cholesky factor of the column's Hessian
makes this a sequence of one-dimensional choices, and a beam search keeps several candidate sequences.
"""

import numpy as np

from gatefit.ir.arrays import Array
from gatefit.support.numba_cache import njit_cached

_MAX_DIGITS = 14


@njit_cached(inline="always")
def _truncate_to_power_of_two(value: float) -> float:
    """Return the signed power of two next to `value` in the direction of zero."""
    return float(np.int64(np.float64(value).view(np.int64) & -(1 << 52)).view(np.float64))


@njit_cached(nogil=True)
def round_column(
    targets: Array, factor: Array, digit_costs: Array, beam_width: int, result: Array, digits: Array
) -> float:
    """Minimise |factor @ (result - targets)|^2 + digit_costs @ digits, for a lower triangular `factor`.

    Write `result` and `digits`, and return the minimum found by a beam of `beam_width`.
    """
    size = len(targets)
    errors, next_errors = np.zeros((beam_width, size)), np.zeros((beam_width, size))
    costs, next_costs = np.zeros(beam_width), np.empty(beam_width)
    parents, counts = np.empty((size, beam_width), np.int64), np.empty((size, beam_width), np.int64)
    choices = np.empty((size, beam_width))
    beam_count = 1
    for k in range(size):
        candidate_count, curvature = 0, factor[k, k] ** 2
        for beam in range(beam_count):
            coupled_error = 0.0
            for j in range(k):
                coupled_error += factor[k, j] * errors[beam, j]
            target = targets[k] - coupled_error / factor[k, k]
            best = alternative = 0.0
            for count in range(_MAX_DIGITS):
                if (
                    candidate_count == beam_width
                    and costs[beam] + count * digit_costs[k] >= next_costs[candidate_count - 1]
                ):
                    break
                for value in (best, alternative):
                    cost = costs[beam] + count * digit_costs[k] + curvature * (value - target) ** 2
                    if candidate_count < beam_width or cost < next_costs[candidate_count - 1]:
                        rank = min(candidate_count, beam_width - 1)
                        candidate_count = rank + 1
                        while rank and next_costs[rank - 1] > cost:
                            next_costs[rank], parents[k, rank] = next_costs[rank - 1], parents[k, rank - 1]
                            choices[k, rank], counts[k, rank] = choices[k, rank - 1], counts[k, rank - 1]
                            rank -= 1
                        next_costs[rank], parents[k, rank] = cost, beam
                        choices[k, rank], counts[k, rank] = value, count
                    if alternative == best:
                        break
                residual = target - best
                if 2 * curvature * residual**2 <= digit_costs[k]:
                    break
                near = _truncate_to_power_of_two(residual)
                far = 2 * near
                if abs(far - residual) < abs(near - residual):
                    near, far = far, near
                best, alternative = best + near, best + far
        for beam in range(candidate_count):
            for j in range(k):
                next_errors[beam, j] = errors[parents[k, beam], j]
            next_errors[beam, k] = choices[k, beam] - targets[k]
            costs[beam] = next_costs[beam]
        errors, next_errors, beam_count = next_errors, errors, candidate_count
    beam = 0
    for k in range(size - 1, -1, -1):
        result[k], digits[k], beam = choices[k, beam], counts[k, beam], parents[k, beam]
    return float(costs[0])
