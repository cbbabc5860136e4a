"""Conversion to a fixed-point graph: exact where the source is quantised, and otherwise to a tolerance."""
