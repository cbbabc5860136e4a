"""Matrix products and convolutions on tensors whose first two axes index seeds and events."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from gatefit.ir.convolutions import Convolution, match_convolution
from gatefit.ir.graph import Node
from gatefit.training.filters import NarrowConvolution

_CONVOLUTION_FUNCTIONS = (functional.conv1d, functional.conv2d, functional.conv3d)
_MIN_FILTER_SAMPLES, _MAX_FILTER_WEIGHTS = 32, 2000


def find_direct_convolution(node: Node, device: torch.device) -> Convolution | None:
    """Return the convolution that `node` computes, or None if it must run as a matrix product.

    It is always None on a GPU, whose convolutions may use transforms that round.
    """
    return match_convolution(node) if device.type == "cpu" else None


def apply_matrix(x: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
    """Return `x @ weights + bias`.

    The shapes are (seeds or 1, events, ..., groups, n), (seeds, groups, n, m) and (seeds, ..., groups, m).
    """
    seed_count, group_count, input_count, column_count = weights.shape
    shape = (seed_count, *x.shape[1:-1], column_count)
    if group_count == 1 and bias.ndim == 3:
        rows = x.reshape(len(x), -1, input_count).expand(seed_count, -1, -1)
        return torch.baddbmm(bias, rows, weights.view(seed_count, input_count, column_count)).view(shape)
    rows = x.reshape(len(x), -1, group_count, input_count).transpose(1, 2)
    sums = rows * weights if input_count == 1 else rows @ weights
    return sums.transpose(1, 2).reshape(shape) + _align_bias(bias, len(shape))


def _align_bias(bias: Tensor, rank: int) -> Tensor:
    return bias.view(len(bias), *[1] * (rank - bias.ndim), *bias.shape[1:])


def apply_convolution(
    node: Node, convolution: Convolution, image: Tensor, weights: Tensor, bias: Tensor
) -> Tensor:
    """Return the convolution of `image`, channels-first in memory, as the next convolution reads it."""
    (seed_count, group_count, _, column_count), windows, event_count = (
        weights.shape,
        convolution.windows,
        image.shape[1],
    )
    taps, rank = [window.size for window in windows], len(windows)
    x = image.reshape(len(image), -1, *image.shape[-1 - rank :]).movedim(-1, 2)
    kernel = weights.transpose(2, 3).reshape(seed_count, group_count * column_count, -1, *taps)
    offsets = bias.reshape(seed_count, -1) if bias.ndim == 3 else kernel.new_zeros(kernel.shape[:2])
    window, (left_padding, right_padding) = windows[0], convolution.padding[0]
    is_narrow = x.shape[-1] >= _MIN_FILTER_SAMPLES and math.prod(weights.shape[1:]) <= _MAX_FILTER_WEIGHTS
    if is_narrow and rank == group_count == window.stride == 1 and left_padding < window.span:
        size = x.shape[-1] + left_padding + right_padding - window.span + 1
        y = NarrowConvolution.apply(x, kernel, offsets, window.dilation, left_padding, size)
    else:
        x = x.expand(seed_count if group_count > 1 else -1, *x.shape[1:])
        joined = x.transpose(0, 1).flatten(1, 2)
        if any(map(any, convolution.padding)):
            joined = functional.pad(
                joined, [zeros for pair in reversed(convolution.padding) for zeros in pair]
            )
        arguments = [w.stride for w in windows], 0, [w.dilation for w in windows], len(x) * group_count
        y = _CONVOLUTION_FUNCTIONS[rank - 1](joined, kernel.flatten(0, 1), offsets.flatten(), *arguments)
        y = y.unflatten(1, (seed_count, -1)).transpose(0, 1)
    y = y.movedim(2, -1).reshape(seed_count, event_count, *node.shape)
    return y if bias.ndim == 3 else y + _align_bias(bias, y.ndim)
