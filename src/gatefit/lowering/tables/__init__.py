"""Lowering of graph networks, whose kernels iterate over tables in RAM."""
