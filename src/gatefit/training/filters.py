"""Narrow convolutions along time, for which PyTorch's CPU kernels spend most of their time on copies."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from gatefit.ir.arrays import Array
from gatefit.support.numba_cache import njit_cached


@njit_cached(nogil=True, fastmath=True, inline="always")
def _add_taps(total: Array, x: Array, taps: Array, dilation: int) -> None:
    """Add the filtered `x` to `total`, four taps at a time to reduce its loads and stores."""
    size, unrolled_count = len(total), len(taps) // 4 * 4
    for k in range(0, unrolled_count, 4):
        a, b, c, d = (
            x[k * dilation :],
            x[(k + 1) * dilation :],
            x[(k + 2) * dilation :],
            x[(k + 3) * dilation :],
        )
        p, q, r, s = taps[k], taps[k + 1], taps[k + 2], taps[k + 3]
        for t in range(size):
            total[t] += p * a[t] + q * b[t] + r * c[t] + s * d[t]
    for k in range(unrolled_count, len(taps)):
        a, p = x[k * dilation :], taps[k]
        for t in range(size):
            total[t] += p * a[t]


@njit_cached(nogil=True, fastmath=True)
def _apply_filters(x: Array, weights: Array, bias: Array, dilation: int, left_padding: int, y: Array) -> None:
    """Write the convolution to `y`.

    `x` is (seeds or 1, events, channels, time), and `weights` is (seeds, filters, channels, taps).
    """
    seeds, filters, channels, taps = weights.shape
    length = x.shape[3]
    padded = np.zeros((channels, max(y.shape[3] + (taps - 1) * dilation, left_padding + length)), x.dtype)
    for seed in range(seeds):
        for event in range(x.shape[1]):
            for channel in range(channels):
                samples, row = x[seed % len(x), event, channel], padded[channel, left_padding:]
                for t in range(length):
                    row[t] = samples[t]
            for column in range(filters):
                total = y[seed, event, column]
                total[:] = bias[seed, column]
                for channel in range(channels):
                    _add_taps(total, padded[channel], weights[seed, column, channel], dilation)


@njit_cached(nogil=True, fastmath=True)
def _accumulate_weight_gradients(
    x: Array, gradients: Array, dilation: int, left_padding: int, weight_gradients: Array
) -> None:
    """Add the gradient of the weights of `_apply_filters` to `weight_gradients`."""
    seeds, filters, channels, taps = weight_gradients.shape
    length, size = x.shape[3], gradients.shape[3]
    padded = np.zeros(max(size + (taps + 3) * dilation, left_padding + length), x.dtype)
    zero = padded.dtype.type(0)
    for seed in range(seeds):
        for event in range(x.shape[1]):
            for channel in range(channels):
                samples, row = x[seed % len(x), event, channel], padded[left_padding:]
                for t in range(length):
                    row[t] = samples[t]
                for column in range(filters):
                    gradient, totals = gradients[seed, event, column], weight_gradients[seed, column, channel]
                    for k in range(0, taps, 4):
                        a, b = padded[k * dilation :], padded[(k + 1) * dilation :]
                        c, d = padded[(k + 2) * dilation :], padded[(k + 3) * dilation :]
                        p = q = r = s = zero
                        for t in range(size):
                            p, q = p + gradient[t] * a[t], q + gradient[t] * b[t]
                            r, s = r + gradient[t] * c[t], s + gradient[t] * d[t]
                        for tap in range(min(4, taps - k)):
                            totals[k + tap] += (p, q, r, s)[tap]


def _filter_tensor(
    x: Tensor, weights: Tensor, bias: Tensor, dilation: int, left_padding: int, size: int
) -> Tensor:
    y = x.new_empty((len(weights), x.shape[1], weights.shape[1], size))
    samples, taps, offsets = (tensor.detach().contiguous().numpy() for tensor in (x, weights, bias))
    _apply_filters(samples, taps, offsets, dilation, left_padding, y.numpy())
    return y


class NarrowConvolution(torch.autograd.Function):  # type: ignore[misc]
    """A differentiable convolution with the tensor layout of `_apply_filters` and `size` output samples."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weights: Tensor, bias: Tensor, dilation: int, left_padding: int, size: int
    ) -> Tensor:
        ctx.save_for_backward(x := x.contiguous(), weights)
        ctx.steps = dilation, left_padding
        return _filter_tensor(x, weights, bias, dilation, left_padding, size)

    @staticmethod
    def backward(ctx: Any, gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x, weights), (dilation, left_padding), gradients = (
            ctx.saved_tensors,
            ctx.steps,
            gradients.contiguous(),
        )
        weight_gradients, input_gradients = weights.new_zeros(weights.shape), None
        _accumulate_weight_gradients(
            x.detach().numpy(), gradients.numpy(), dilation, left_padding, weight_gradients.numpy()
        )
        if ctx.needs_input_grad[0]:
            mirrored, mirrored_padding = (
                weights.transpose(1, 2).flip(3),
                (weights.shape[3] - 1) * dilation - left_padding,
            )
            input_gradients = _filter_tensor(
                gradients, mirrored, mirrored[..., 0, 0] * 0, dilation, mirrored_padding, x.shape[3]
            )
        return input_gradients, weight_gradients, gradients.sum(3).sum(1), None, None, None
