"""Power-up states for simulation: initial values for the registers and RAMs that the HDL leaves undefined."""

import random
import re
from enum import Enum

_VERILOG_DECLARATION = re.compile(r"\breg\s*(?:\[(\d+):0\]\s*|\s)(\w+)\s*(?:\[0:(\d+)\]\s*)?;")
_VERILOG_INITIALIZED = re.compile(
    r"\binitial\s+(?:begin\s+)?(?:for\s*\([^)]*\)\s*)?(\w+)|\$readmem[hb]\s*\([^,]*,\s*(\w+)"
)
_VHDL_DECLARATION = re.compile(r"(\bsignal\s+\w+\s*:\s*)(unsigned\((\d+) downto 0\)|\w+)\s*;")
_VHDL_ARRAY_TYPE = re.compile(r"\btype (\w+) is array \([^)]*\) of unsigned\((\d+) downto 0\)")
# Icarus Verilog limits the length of a literal.
_MAX_LITERAL_BITS = 4096


class PowerUp(Enum):
    """The values that uninitialized registers and RAMs have at the start of a simulation."""

    UNDEFINED = "undefined"
    ZEROS = "zeros"
    ONES = "ones"
    RANDOM = "random values"


def add_initial_values(source: str, hdl: str, state: PowerUp, rng: random.Random) -> str:
    """Return `source` with `state` in each register that has no initial value. Line numbers do not change."""

    def draw_hex(width: int) -> str:
        value = (
            rng.getrandbits(width) if state is PowerUp.RANDOM else (state is PowerUp.ONES) * ~(-1 << width)
        )
        return f"{value:x}"

    def initialize_verilog(match: re.Match[str]) -> str:
        width, name, last_address = int(match[1] or 0) + 1, match[2], match[3]
        if name in initialized_names:
            return match[0]
        widths = [min(width - low, _MAX_LITERAL_BITS) for low in range(0, width, _MAX_LITERAL_BITS)]
        value = "{" + ", ".join(f"{bits}'h{draw_hex(bits)}" for bits in widths) + "}"
        if last_address is None:
            return f"{match[0][:-1]} = {value};"
        # Yosys unrolls an initial loop, which takes minutes for a deep RAM.
        index = f"{name}_power_up_index"
        loop = f"for ({index} = 0; {index} <= {last_address}; {index} = {index} + 1)"
        return f"{match[0]} `ifndef YOSYS integer {index}; initial {loop} {name}[{index}] = {value}; `endif"

    def initialize_vhdl(match: re.Match[str]) -> str:
        high = match[3] or word_high_bits.get(match[2])
        if high is None:
            return match[0]
        value = f'{int(high) + 1}x"{draw_hex(int(high) + 1)}"'
        return f"{match[1]}{match[2]} := {value if match[3] else f'(others => {value})'};"

    if state is PowerUp.UNDEFINED:
        return source
    if hdl == "vhdl":
        word_high_bits = dict(_VHDL_ARRAY_TYPE.findall(source))
        return _VHDL_DECLARATION.sub(initialize_vhdl, source)
    initialized_names = {assigned or loaded for assigned, loaded in _VERILOG_INITIALIZED.findall(source)}
    return _VERILOG_DECLARATION.sub(initialize_verilog, source)
