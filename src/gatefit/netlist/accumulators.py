"""Memories with one read-modify-write per cycle, at addresses in any order."""

from collections.abc import Callable

from gatefit.netlist.builder import Builder
from gatefit.netlist.cells import Wire, resize_wire
from gatefit.netlist.deep_ram import DeepRam
from gatefit.netlist.state import build_delay_line, create_data_register

# Block RAM has a read latency of one cycle, and the update takes another. So the last three updates may
# not have reached the RAM, and must be forwarded.
_WRITE_STAGE_SPAN = 2


def build_read_modify_write(
    builder: Builder,
    address: Wire,
    width: int,
    update: Callable[[Wire], Wire],
    enable: int,
    clear: int = 0,
    depth: int = 0,
) -> Wire:
    """Build an accumulator memory, and return the word at `address` after all earlier updates.

    That includes the update of the previous cycle. The word then becomes zero if `clear` is 1, or else
    `update(word)` if `enable` is 1. `update` must fit in one cycle. A word is undefined until it has been
    cleared. If `depth` is 0, the memory has a word for every address.
    """
    ram = DeepRam(builder, depth or 1 << len(address), width, _WRITE_STAGE_SPAN)
    result_register = create_data_register(builder, width)
    write_enable, last_result = builder.reduce_or((enable, clear)), result_register.read()

    def build_address_match(age: int) -> int:
        *delayed_address, delayed_enable = build_delay_line(builder, (*address, write_enable), age, 1)
        differences = tuple(builder.reduce_xor(pair) for pair in zip(address, delayed_address))
        return builder.reduce_and((delayed_enable, builder.reduce_or(differences) ^ 1))

    forwarded_word = builder.build_mux(
        build_address_match(1), last_result, build_delay_line(builder, last_result, 1, 1)
    )
    stored_word = builder.build_mux(
        build_address_match(3), build_delay_line(builder, last_result, 2, 1), ram.read(address)
    )
    word = builder.build_mux(
        builder.reduce_or((build_address_match(1), build_address_match(2))), forwarded_word, stored_word
    )
    result_register.write(resize_wire(update(word), width), 1, clear=clear)
    # The RAM is written from the register, a cycle late, which keeps it out of the loop.
    *delayed_address, delayed_enable = build_delay_line(builder, (*address, write_enable), 1, 1)
    ram.write(last_result, delayed_enable, tuple(delayed_address))
    return word


def build_unsigned_max(builder: Builder, a: Wire, b: Wire) -> Wire:
    """Return the maximum of two unsigned words."""
    return builder.build_mux(builder.build_unsigned_at_least(a, b), a, b)
