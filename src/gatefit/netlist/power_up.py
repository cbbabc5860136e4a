"""Initial values of registers. Only control registers have one, since initial values restrict retiming."""

from gatefit.netlist.cells import Cell, CellKind, Netlist

type NetValues = dict[int, int]


def get_initial_value(netlist: Netlist, cell: Cell) -> int | None:
    """Return the power-up value of a REGISTER or STATE cell, or None if it has none."""
    if cell.kind is CellKind.STATE:
        return next(iter(netlist.memories[cell.parameters.memory_index].words), None)
    if cell.kind is not CellKind.REGISTER:
        return None
    has_clear, initial_value = len(cell.operands) > 1, cell.parameters.initial_value
    return 0 if has_clear and initial_value is None else initial_value


def propagate_reset(netlist: Netlist, reset: int) -> NetValues:
    """Return the value of each net that `reset` = 1 determines, whatever the other inputs and the state."""
    values = {0: 0, 1: 1, reset: 1, reset ^ 1: 0}
    determined_nets = {reset, reset ^ 1}
    for cell in netlist.cells:
        if all(map(determined_nets.isdisjoint, cell.operands)):
            continue
        for net, value in zip(cell.wire, _evaluate_cell(cell, values)):
            if value is not None:
                values |= {net: value, net ^ 1: value ^ 1}
                determined_nets |= {net, net ^ 1}
    return values


def _evaluate_cell(cell: Cell, values: NetValues) -> list[int | None]:
    """Evaluate a logic cell in three-valued logic, in which None is unknown."""
    operands = [[values.get(net) for net in wire] for wire in cell.operands]
    match cell.kind:
        case CellKind.ANY:
            return [1 if 1 in operands[0] else None if None in operands[0] else 0]
        case CellKind.MUX:
            (select,), if_one, if_zero = operands
            if select is None:
                return [a if a == b else None for a, b in zip(if_one, if_zero)]
            return if_one if select else if_zero
        case CellKind.ROM:
            addresses = [
                address
                for address in range(1 << len(operands[0]))
                if all(value in (None, address >> bit & 1) for bit, value in enumerate(operands[0]))
            ]
            results = (
                {table >> address & 1 for address in addresses} for table in cell.parameters.truth_tables
            )
            return [result.pop() if len(result) == 1 else None for result in results]
    return []
