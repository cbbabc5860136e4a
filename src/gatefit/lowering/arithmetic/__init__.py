"""Sums, products and nonlinear operations as netlist cells."""
