"""Layers composed of graph primitives, for use by readers and custom layers.

Each function takes nodes or constant arrays, follows NumPy's rules for axes and broadcasting, and folds to an
array if all its operands are constant.
"""
