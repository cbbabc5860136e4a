"""Lowering of a fixed-point graph to a pipelined netlist. No step changes an output bit."""
