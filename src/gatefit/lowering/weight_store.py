"""Loadable weights in RAM. Each channel has an active bank and a spare bank that receives writes."""

import numpy as np

from gatefit.ir.arrays import Array
from gatefit.ir.ops import WEIGHT_BITS, Loadable
from gatefit.lowering.arithmetic.sums import Sum
from gatefit.netlist.builder import Builder
from gatefit.netlist.cells import Memory, Wire
from gatefit.netlist.ports import WeightPort
from gatefit.netlist.state import Counter, Ram, count_index_bits
from gatefit.target.timing import LUT_RAM_ADDRESS_BITS

_DECODED_BITS = 4


class _ChannelFlags:
    """One bit for each channel, which can be read and rewritten within one cycle.

    Block RAM is too slow for that. So the channels are split into groups that each fit a LUT RAM, and the
    multiplexer over the groups lies outside the loop from a read to its write.
    """

    def __init__(self, builder: Builder, port: WeightPort) -> None:
        self._builder, self._address_bits = builder, min(port.channel_bits, LUT_RAM_ADDRESS_BITS)
        depth = 1 << self._address_bits
        memory = Memory(self._address_bits, 1, (0,) * depth)
        self._groups = [Ram(builder, memory) for _ in range(0, port.channels, depth)]

    def read_flag(self, channel: Wire) -> int:
        flags = [group.read(channel) for group in self._groups]
        return self._builder.build_mux_tree(channel[self._address_bits :], flags)[0]

    def copy_flag(self, source: _ChannelFlags, channel: Wire, enable: int, invert: bool = False) -> None:
        """Set the flag of `channel` to its flag in `source` when `enable` is 1."""
        for index, (group, source_group) in enumerate(zip(self._groups, source._groups)):
            selected = self._builder.build_equals_constant(channel[self._address_bits :], index)
            flag = source_group.read(channel)[0] ^ invert
            group.write((flag,), self._builder.build_lut(np.logical_and, enable, selected), channel)


class WeightStore:
    """The weight RAMs and their write port. Every bank is initialised with `image`.

    `settling` is 1 for a sample whose history was computed with another weight set.
    """

    def __init__(self, builder: Builder, port: WeightPort, image: Array, reset: int, start: int) -> None:
        self._builder, self._image = builder, (image & (1 << WEIGHT_BITS) - 1).tolist()
        (write,), (self.reading,), address, self._data = (
            builder.add_input_port(name, [bits])[0] for name, bits in port.input_widths.items()
        )
        builder.layer = "weights"
        # No RAM is written during a reset, which is also the state in which the pipeline powers up.
        self._write, sample = (
            builder.build_lut(lambda net, r: net & ~r, net, reset) for net in (write, start)
        )
        self._index, self._target_channel = address[: port.index_bits], address[port.index_bits :]
        channel = Counter(builder, port.channels).connect_controls(start, reset).value
        channel += (0,) * (port.channel_bits - len(channel))
        commit = self._build_write_enable(port.words)
        banks = _ChannelFlags(builder, port)
        active_bank = banks.read_flag(self._target_channel)
        banks.copy_flag(banks, self._target_channel, commit, invert=True)
        self._active_address, self._spare_address = (
            (*channel, banks.read_flag(channel)),
            (*self._target_channel, active_bank ^ 1),
        )

        # Reading back from a copy saves each weight's RAM a port, and a multiplexer over all of them.
        padded = [*self._image, *[0] * ((1 << port.index_bits) - port.words)]
        read_back_ram = Ram(
            builder, Memory(len(address) + 1, WEIGHT_BITS, tuple(padded) * (2 << port.channel_bits))
        )
        read_back_ram.write(
            self._data,
            builder.build_lut(lambda w, c: w & ~c, self._write, commit),
            (*self._index, *self._spare_address),
        )
        self.read_back = read_back_ram.read((*address, active_bank))
        self.settling = self._build_settling_flag(port, commit, sample, channel) if port.settling else 0

    def _build_write_enable(self, index: int) -> int:
        bit_offsets = range(0, len(self._index), _DECODED_BITS)
        matches = (
            self._builder.build_equals_constant(self._index[bit : bit + _DECODED_BITS], index >> bit)
            for bit in bit_offsets
        )
        # With a true output, unlike an inverted one, the enable's registers have the initial value zero.
        return self._builder.build_lut(lambda *nets: np.all(nets, axis=0), self._write, *matches)

    def _build_settling_flag(self, port: WeightPort, commit: int, start: int, channel: Wire) -> int:
        builder, bits = self._builder, count_index_bits(port.settling + 1)
        # A commit makes these two differ, and the channel's next sample makes them agree.
        requested, acknowledged = _ChannelFlags(builder, port), _ChannelFlags(builder, port)
        requested.copy_flag(acknowledged, self._target_channel, commit, invert=True)
        acknowledged.copy_flag(requested, channel, start)
        is_new_set = builder.reduce_xor((requested.read_flag(channel), acknowledged.read_flag(channel)))
        zeros = (0,) * (1 << port.channel_bits)
        counts = Ram(builder, Memory(port.channel_bits, bits, zeros, span=port.channels - 1))
        state = (*counts.read(channel), is_new_set)
        remaining = np.append(np.arange(1 << bits), np.full(1 << bits, port.settling))
        counts.write(builder.build_rom(state, np.maximum(remaining - 1, 0), bits), start, channel)
        return builder.reduce_or(state)

    def _build_word_ram(self, index: int) -> Sum:
        address_bits = len(self._active_address)
        ram = Ram(
            self._builder, Memory(address_bits, WEIGHT_BITS, (self._image[index],) * (1 << address_bits))
        )
        ram.write(self._data, self._build_write_enable(index), self._spare_address)
        return Sum.from_signed(ram.read(self._active_address))

    def read_parameters(self, op: Loadable) -> tuple[Array, Array]:
        """Return the weights and bias of `op`.

        Each use of a matrix has its own RAM, which is smaller than the delay lines that sharing would need.
        """
        weight_count = op.weights.size
        words = np.array(
            [self._build_word_ram(op.address + index) for index in range(weight_count + op.bias.size)]
        )
        return words[:weight_count].reshape(op.weights.shape), words[weight_count:].reshape(op.bias.shape)
