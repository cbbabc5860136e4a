"""Simulating the wrappers in a design's directory."""
