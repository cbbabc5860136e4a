"""Partitioning of a graph network into kernels and buffers."""
