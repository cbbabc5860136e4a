"""Tracing of a node's operands through views to lanes and schedule cycles, and routing to their users."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from gatefit.ir.arrays import ZERO_FRACTION, Array, count_fraction_bits
from gatefit.ir.graph import Node
from gatefit.ir.ops import Constant
from gatefit.ir.views import trace_views_jointly
from gatefit.lowering.arithmetic.nonlinear import build_value_mux
from gatefit.lowering.arithmetic.sums import AdderTreeBuilder, Sum
from gatefit.lowering.folding.buffers import ScheduledTensor, TensorReads
from gatefit.lowering.folding.controller import ControlSteps
from gatefit.lowering.lower import compute_codes
from gatefit.netlist.state import count_index_bits

IDLE = -1
_TYPICAL_BITS = 9


class ScheduledOperands:
    """The elements of all tensors behind the views, indexed consecutively. The last index is `zero`.

    `index` has each operand's element indices. For each element, `time` has its schedule cycle, or -1 for a
    constant, `lane` has its lane, and `fraction` has that lane's fraction bits.
    """

    def __init__(
        self, adders: AdderTreeBuilder, nodes: Sequence[Node], tensors: Mapping[Node, ScheduledTensor]
    ) -> None:
        self._adders = adders
        roots, (*self.index, _) = trace_views_jointly([*nodes, Node(Constant(np.zeros(1)))])
        self._starts = np.cumsum([0, *(root.size for root in roots)])
        self.zero = int(self._starts[-1]) - 1
        self._tensors = {
            start: tensors[root] for start, root in zip(self._starts.tolist(), roots) if root in tensors
        }
        self.time, self.lane = np.full((2, self.zero + 1), -1)
        self.fraction, self._constants = np.zeros(self.zero + 1, np.int64), np.zeros(self.zero + 1)
        for start, root in zip(self._starts.tolist(), roots):
            root_slice = slice(start, start + root.size)
            if isinstance(root.op, Constant):
                self._constants[root_slice] = root.op.values.ravel()
                self.fraction[root_slice] = count_fraction_bits(self._constants[root_slice])
            else:
                tensor = tensors[root]
                self.time[root_slice], self.lane[root_slice] = tensor.times[tensor.step], tensor.lane + start
                self.fraction[root_slice] = tensor.fraction[tensor.lane]

    @property
    def common_cycle(self) -> int | None:
        """The schedule cycle in which all elements are computed, or None if there are several."""
        schedules = {tuple(tensor.times.tolist()) for tensor in self._tensors.values()} or {(0,)}
        return next(iter(schedules))[0] if len(schedules) == 1 and len(next(iter(schedules))) == 1 else None

    def _group_reads(
        self, element_indices: Array, steps: ControlSteps
    ) -> Iterator[tuple[tuple[Array, Array], TensorReads]]:
        for start, tensor in self._tensors.items():
            step, slot = np.nonzero((element_indices >= start) & (element_indices < start + len(tensor.lane)))
            if len(step):
                yield (
                    (step, slot),
                    TensorReads(self._adders, tensor, element_indices[step, slot] - start, step, slot, steps),
                )

    def estimate_luts(self, element_indices: Array, steps: ControlSteps) -> float:
        """Estimate the LUTs that `fetch_elements` would use."""
        return _TYPICAL_BITS * sum(
            reads.luts_per_bit for _, reads in self._group_reads(element_indices, steps)
        )

    def get_fractions(self, element_indices: Array) -> Array:
        return np.where(element_indices == IDLE, ZERO_FRACTION, self.fraction[element_indices])

    def fetch_elements(
        self, element_indices: Array, steps: ControlSteps, fraction: Array | None = None
    ) -> tuple[Array, Array]:
        """Return each slot's value, which is `element_indices[step, slot]` in each step, and its fraction.

        The fraction is the slot's maximum, unless `fraction` specifies a sufficient one for each step.
        """
        fraction = np.broadcast_to(
            self.get_fractions(element_indices).max(axis=0) if fraction is None else fraction,
            element_indices.shape,
        )
        tap_indices = np.full(element_indices.shape, IDLE, dtype=np.int64)
        values: list[Sum] = []
        tap_fractions: list[int] = []
        for coordinates, reads in self._group_reads(element_indices, steps):
            read_taps, taps, fractions = reads.build_taps()
            tap_indices[coordinates] = read_taps + len(values)
            values, tap_fractions = values + taps, tap_fractions + fractions.tolist()
        slots = np.empty(element_indices.shape[1], dtype=object)
        for slot, (slot_elements, slot_taps, slot_fraction) in enumerate(
            zip(element_indices.T, np.ascontiguousarray(tap_indices.T), fraction.T)
        ):
            # Each multiplexer input is a tap at one alignment. All constants together form one more input.
            keys = np.where(slot_taps == IDLE, IDLE, slot_taps * 1024 + slot_fraction + 512)
            distinct, first, choice = np.unique(
                keys[slot_elements != IDLE], return_index=True, return_inverse=True
            )
            options = [
                self._fetch_constant(np.where(slot_taps == IDLE, slot_elements, IDLE), slot_fraction, steps)
                if key == IDLE
                else values[key // 1024] << key % 1024 - 512 - tap_fractions[key // 1024]
                for key in distinct[np.argsort(first)].tolist()
            ]
            # Inputs are ordered by first use, so that most slots share one select signal.
            selects = np.full(len(slot_elements), IDLE)
            selects[slot_elements != IDLE] = np.argsort(np.argsort(first))[choice]
            slots[slot] = (
                build_value_mux(self._adders, steps.get_step_word(selects), options)
                if len(options) > 1
                else [*options, Sum.from_constant(0)][0]
            )
        return slots, fraction[0]

    def _fetch_constant(self, element_indices: Array, fraction: Array, steps: ControlSteps) -> Sum:
        is_defined = element_indices != IDLE
        return build_step_constant(
            steps,
            compute_codes(np.where(is_defined, self._constants[element_indices], 0), fraction),
            is_defined,
        )


def build_step_constant(steps: ControlSteps, integers: Array, is_defined: Array) -> Sum:
    """Return a value that equals each step's entry of `integers`, in the steps where `is_defined` is true."""
    low, high = min(integers[is_defined]), max(integers[is_defined])
    bit_offsets = range(0, count_index_bits(high - low + 1), 60)
    limbs = (
        np.where(is_defined, (integers - low) >> bit & (1 << 60) - 1, IDLE).astype(np.int64)
        for bit in bit_offsets
    )
    return Sum.from_unsigned(
        tuple(
            net for limb in limbs for net in steps.get_step_word(limb, 1 << 60 if len(bit_offsets) > 1 else 0)
        ),
        low,
        high - low,
    )
