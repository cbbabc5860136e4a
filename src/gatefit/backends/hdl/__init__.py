"""Print a netlist as Verilog or VHDL, with its test bench and scripts."""
