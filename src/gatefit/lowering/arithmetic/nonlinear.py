"""Rounding, saturation, comparison, selection and table lookup on integer sums."""

from collections.abc import Callable, Sequence

import numpy as np

from gatefit.ir.arrays import Array
from gatefit.ir.formats import Rounding
from gatefit.lowering.arithmetic.sums import AdderTreeBuilder, Sum, count_signed_bits
from gatefit.netlist.cells import Wire, create_constant_wire

# With more edges than this, a binary search takes less logic than one comparator per edge.
_MAX_COMPARATORS = 15

_NONNEGATIVE_ROUNDING = {
    Rounding.TO_ZERO: Rounding.FLOOR,
    Rounding.FROM_ZERO: Rounding.CEILING,
    Rounding.HALF_TO_ZERO: Rounding.HALF_DOWN,
    Rounding.HALF_FROM_ZERO: Rounding.HALF_UP,
}


def lower_requantize(
    adders: AdderTreeBuilder,
    value: Sum,
    dropped_bits: int,
    rounding: Rounding,
    low: int | None,
    high: int | None,
    wrap: bool,
) -> Sum:
    """Return `value / 2**dropped_bits`, rounded, then saturated or wrapped to the range `low` to `high`."""
    if all(term.shift >= dropped_bits for term in value.terms) and value.constant % (1 << dropped_bits) == 0:
        value, dropped_bits = value.divide_exactly(dropped_bits), 0
    if value.low >= 0 or (not wrap and low is not None and low >= 0):
        rounding = _NONNEGATIVE_ROUNDING.get(rounding, rounding)
    if dropped_bits and rounding in _NONNEGATIVE_ROUNDING:
        value, dropped_bits = _round_by_sign(adders, value, dropped_bits, rounding), 0
    half = (1 << dropped_bits) >> 1
    rounding_offsets = {Rounding.FLOOR: 0, Rounding.CEILING: 2 * half - 1, Rounding.HALF_DOWN: half - 1}
    value += rounding_offsets.get(rounding, half) if dropped_bits else 0
    to_even = bool(dropped_bits) and rounding is Rounding.HALF_EVEN
    min_code, max_code = (
        (value.low >> dropped_bits) - (to_even and value.low % (4 * half) == 2 * half),
        value.high >> dropped_bits,
    )
    low, high = min_code if low is None else low, max_code if high is None else high
    if not wrap and (max_code <= low or min_code >= high):
        return Sum.from_constant(low if max_code <= low else high)
    is_in_range = low <= min_code and max_code <= high
    if is_in_range and not dropped_bits:
        return value
    base = low if wrap and not is_in_range else max(low, min_code)
    if is_in_range:
        # The constant's bits above the dropped bits need no adder, unless omitting them widens the word.
        base = value.constant >> dropped_bits
        if base > min_code or (max_code - base).bit_length() > (max_code - min_code).bit_length():
            base = (
                0
                if min_code >= 0 and max_code.bit_length() == (max_code - min_code).bit_length()
                else min_code
            )
    if to_even and base & 1:
        rounded_word = _floor_to_even(
            adders,
            adders.build_word(value, dropped_bits + 1 + count_signed_bits(min_code, max_code)),
            dropped_bits,
        )
        return lower_requantize(
            adders,
            Sum.from_signed(rounded_word).restrict_range(min_code, max_code),
            0,
            rounding,
            low,
            high,
            wrap,
        )

    max_word = (high if wrap and not is_in_range else min(high, max_code)) - base
    can_underflow = not wrap and min_code < base
    width = (
        max_word.bit_length()
        if wrap or is_in_range
        else count_signed_bits(min_code - base, max_code - base) - (not can_underflow)
    )
    wire = adders.build_word(value + (-base << dropped_bits), width + dropped_bits)
    wire = _floor_to_even(adders, wire, dropped_bits) if to_even else wire[dropped_bits:]
    if not wrap and not is_in_range:
        builder, result_bits = adders.builder, max_word.bit_length()
        magnitude = wire[: len(wire) - can_underflow]
        overflow = (
            builder.build_unsigned_at_least(magnitude, create_constant_wire(max_word + 1, result_bits + 1))
            if max_code > high
            else 0
        )
        clipped = builder.build_mux(
            overflow, create_constant_wire(max_word, result_bits), magnitude[:result_bits]
        )
        wire = builder.build_mux(wire[-1], (), clipped) if can_underflow else clipped
    return Sum.from_unsigned(wire, base, max_word)


def _floor_to_even(adders: AdderTreeBuilder, wire: Wire, dropped_bits: int) -> Wire:
    """Truncate a word to which half a step was added. A tie, whose remainder is zero, gets an even result."""
    builder = adders.builder
    return (
        builder.build_mux(builder.reduce_or(wire[:dropped_bits]), wire[dropped_bits : dropped_bits + 1], ())
        + wire[dropped_bits + 1 :]
    )


def _round_by_sign(adders: AdderTreeBuilder, value: Sum, dropped_bits: int, rounding: Rounding) -> Sum:
    builder = adders.builder
    value += (1 << (dropped_bits - 1)) - 1 if rounding.is_nearest else 0
    wire = adders.build_word(value, max(count_signed_bits(value.low, value.high), dropped_bits + 1))
    depends_on_sign = (
        builder.reduce_and(wire[:dropped_bits])
        if rounding.is_nearest
        else builder.reduce_or(wire[:dropped_bits])
    )
    up_if_negative = rounding in (Rounding.TO_ZERO, Rounding.HALF_TO_ZERO)
    increment = builder.reduce_and((depends_on_sign, wire[-1] if up_if_negative else wire[-1] ^ 1))
    return Sum.from_signed(wire[dropped_bits:]).restrict_range(
        value.low >> dropped_bits, value.high >> dropped_bits
    ) + Sum.from_unsigned((increment,))


def compare_at_least(adders: AdderTreeBuilder, value: Sum, edge: int) -> int:
    """Return a net that is 1 when `value >= edge`."""
    if not value.low < edge <= value.high or not adders.reduce_sum(value).terms:
        return int(edge <= value.low if value.terms else edge <= value.constant)
    (term,) = value.terms
    if term.negative:
        return compare_at_least(adders, -value, 1 - edge) ^ 1
    min_word = max(-((value.constant - edge) >> term.shift), 0)
    return adders.builder.build_unsigned_at_least(
        term.wire, create_constant_wire(min_word, min_word.bit_length())
    )


def _build_common_base_words(adders: AdderTreeBuilder, values: Sequence[Sum]) -> tuple[list[Wire], int, int]:
    """Return `values` as unsigned offsets from a common base, that base, and the maximum offset."""
    base, high = min(value.low for value in values), max(value.high for value in values)
    # Words that already have a common base need no adder.
    constants = {value.constant for value in values if value.terms}
    if len(constants) == 1 and all(len(v.terms) < 2 and not any(t.negative for t in v.terms) for v in values):
        base = min(base, *constants)
    return (
        [adders.build_word(value + -base, (value.high - base).bit_length()) for value in values],
        base,
        high - base,
    )


def lower_max_with_index(adders: AdderTreeBuilder, values: Sequence[Sum]) -> tuple[Sum, Sum]:
    """Return the maximum of `values`, and the index of its first occurrence."""
    builder, lower_bound = adders.builder, max(value.low for value in values)
    words, base, max_word = _build_common_base_words(adders, values)
    width = (len(values) - 1).bit_length()
    candidates = [
        (word, create_constant_wire(index, width))
        for index, word in enumerate(words)
        if values[index].high >= lower_bound
    ]
    while len(candidates) > 1:
        winners = []
        for (a, index_a), (b, index_b) in zip(candidates[::2], candidates[1::2]):
            select_a = builder.build_unsigned_at_least(a, b)
            winners.append((builder.build_mux(select_a, a, b), builder.build_mux(select_a, index_a, index_b)))
        candidates = winners + candidates[2 * len(winners) :]
    word, index = candidates[0]
    return Sum.from_unsigned(word, base, max_word).restrict_range(
        lower_bound, base + max_word
    ), Sum.from_unsigned(index, 0, len(values) - 1)


def lower_max(adders: AdderTreeBuilder, values: Sequence[Sum]) -> Sum:
    """Return the maximum of `values`."""
    if all(value.low >= 0 and value.high <= 1 for value in values):
        return Sum.from_unsigned(
            (adders.builder.reduce_or(tuple(adders.build_word(value, 1)[0] for value in values)),)
        )
    return lower_max_with_index(adders, values)[0]


def lower_min_or_max(adders: AdderTreeBuilder, a: Sum, b: Sum, smaller: bool) -> Sum:
    """Return the minimum of `a` and `b` if `smaller` is true, and otherwise the maximum."""
    if a.low == a.high:
        a, b = b, a
    if b.low == b.high:
        low, high = (min(a.low, b.low), b.low) if smaller else (b.low, max(a.high, b.low))
        return lower_requantize(adders, a, 0, Rounding.FLOOR, low, high, False)
    (x, y), base, max_word = _build_common_base_words(adders, (a, b))
    return Sum.from_unsigned(
        adders.builder.build_mux(adders.builder.build_unsigned_at_least(x, y) ^ smaller, x, y), base, max_word
    )


def lower_select(adders: AdderTreeBuilder, condition: Sum, a: Sum, b: Sum) -> Sum:
    """Return `a` if `condition` is nonzero, and otherwise `b`."""
    return build_value_mux(adders, (adders.builder.reduce_or(adders.build_signed_word(condition)),), (b, a))


def build_value_mux(adders: AdderTreeBuilder, index: Wire, values: Sequence[Sum]) -> Sum:
    """Return the element of `values` that the word on `index` selects."""
    words, base, max_word = _build_common_base_words(adders, values)
    return Sum.from_unsigned(adders.builder.build_mux_tree(index, words), base, max_word)


def count_address_bits(adders: AdderTreeBuilder, value: Sum) -> int:
    """Reduce `value`, and return the width of its word."""
    return sum(len(term.wire) for term in adders.reduce_sum(value).terms)


def lower_lookup(adders: AdderTreeBuilder, value: Sum, function: Callable[[Array], Array]) -> Sum:
    """Return `function(value)` from a ROM that the value's word addresses directly.

    `function` maps arrays of integers.
    """
    if count_address_bits(adders, value) > (value.high - value.low).bit_length():
        span = value.high - value.low
        value = Sum.from_unsigned(adders.build_word(value + -value.low, span.bit_length()), value.low, span)
    if not value.terms:
        return Sum.from_constant(int(function(np.array([value.constant], dtype=object))[0]))
    (term,) = value.terms
    steps = np.arange(1 << len(term.wire)).astype(object) << term.shift
    arguments = value.constant + (-steps if term.negative else steps)
    valid = (value.low <= arguments) & (arguments <= value.high)
    return _build_table(
        adders, term.wire, function(np.clip(arguments, arguments[valid].min(), arguments[valid].max()))
    )


def _build_table(adders: AdderTreeBuilder, address: Wire, entries: Array) -> Sum:
    builder, low, high = adders.builder, int(entries.min()), int(entries.max())
    if len(address) > builder.device.lut_inputs + 1:
        # A symmetric table stores its upper half, which the lower half reads with an inverted address.
        upper, mirrored = entries[len(entries) // 2 :], entries[::-1][len(entries) // 2 :]
        lower_half = address[-1] ^ 1
        if np.all(upper == mirrored):
            return _build_table(adders, builder.build_conditional_inverter(address[:-1], lower_half), upper)
        if np.all(upper + mirrored == low + high):
            width, folded = (
                (high - low).bit_length(),
                builder.build_conditional_inverter(address[:-1], lower_half),
            )
            # Inverting a word mirrors it about the middle of its width, so centre the entries there.
            margin, is_odd = divmod((1 << width) - 1 - (high - low), 2)
            word = builder.build_conditional_inverter(
                builder.build_rom(folded, _narrow_to_int64(upper - low + margin), width), lower_half
            )
            return (
                Sum.from_unsigned(word, low - margin) + -Sum.from_unsigned((lower_half if is_odd else 0,))
            ).restrict_range(low, high)
    base = 0 if low >= 0 and high.bit_length() == (high - low).bit_length() else low
    return Sum.from_unsigned(
        builder.build_rom(address, _narrow_to_int64(entries - base), (high - base).bit_length()),
        base,
        high - base,
    )


def _narrow_to_int64(integers: Array) -> Array:
    return integers.astype(np.int64) if int(integers.max()).bit_length() < 63 else integers


def lower_threshold(adders: AdderTreeBuilder, value: Sum, edges: Sequence[int]) -> Sum:
    """Return the number of ascending `edges` that are at most `value`."""
    builder, base_count = adders.builder, sum(edge <= value.low for edge in edges)
    edges = [edge for edge in edges if value.low < edge <= value.high]
    width = len(edges).bit_length()
    if not edges:
        return Sum.from_constant(base_count)
    if count_address_bits(adders, value) <= builder.device.lut_inputs + width:
        return (
            lower_lookup(adders, value, lambda x: np.searchsorted(np.array(edges, dtype=object), x, "right"))
            + base_count
        )
    if len(edges) <= _MAX_COMPARATORS:
        comparisons = tuple(compare_at_least(adders, value, edge) for edge in edges)
        count = tuple(builder.reduce_xor(comparisons[(1 << bit) - 1 :: 1 << bit]) for bit in range(width))
        return Sum.from_unsigned(count, base_count, len(edges))
    bits = (value.high - value.low + 1).bit_length()
    word = adders.build_word(value + -value.low, bits)
    limits = np.array([value.low, *edges, *[value.high + 1] * ((1 << width) - 1 - len(edges))], dtype=object)
    count = ()
    for bit in reversed(range(width)):
        limit = builder.build_rom(count, _narrow_to_int64(limits[1 << bit :: 2 << bit] - value.low), bits)
        count = (builder.build_unsigned_at_least(word, limit), *count)
    return Sum.from_unsigned(count, base_count, len(edges))
