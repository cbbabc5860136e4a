"""A RAM of any depth, composed of a few banks whose depths are powers of two."""

from gatefit.netlist.builder import Builder
from gatefit.netlist.cells import Memory, Wire, resize_wire
from gatefit.netlist.state import Ram, count_index_bits

_MAX_BANK_COUNT = 3
# A RAM block has at least this many address bits, so a smaller bank saves nothing.
_MIN_BANK_ADDRESS_BITS = 9


def _compute_bank_address_bits(depth: int) -> list[int]:
    """Return the address width of each bank, largest first."""
    step = 1 << _MIN_BANK_ADDRESS_BITS
    if depth <= step:
        return [max(count_index_bits(depth), 1)]
    while (rounded := -(-depth // step) * step).bit_count() > _MAX_BANK_COUNT:
        step *= 2
    return [bit for bit in reversed(range(rounded.bit_length())) if rounded >> bit & 1]


class DeepRam:
    """A RAM of `depth` words. An out-of-range address aliases an existing word."""

    def __init__(self, builder: Builder, depth: int, width: int, span: int) -> None:
        self._builder, self._bank_address_bits = builder, _compute_bank_address_bits(depth)
        self._rams = [Ram(builder, Memory(bits, width, span=span)) for bits in self._bank_address_bits]

    def _get_later_bank_flags(self, address: Wire) -> Wire:
        """Return, for each bank but the last, whether an address in no earlier bank is in a later one."""
        return tuple(resize_wire(address, bits + 1)[bits] for bits in self._bank_address_bits[:-1])

    def read(self, address: Wire) -> Wire:
        *words, word = (ram.read(address) for ram in self._rams)
        for is_in_later_bank, bank_word in zip(self._get_later_bank_flags(address)[::-1], words[::-1]):
            word = self._builder.build_mux(is_in_later_bank, word, bank_word)
        return word

    def write(self, word: Wire, enable: int, address: Wire) -> None:
        later_bank_flags = (*self._get_later_bank_flags(address), 0)
        for k, ram in enumerate(self._rams):
            ram.write(
                word,
                self._builder.reduce_and((enable, *later_bank_flags[:k], later_bank_flags[k] ^ 1)),
                address,
            )
