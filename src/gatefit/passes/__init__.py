"""Rewrites and analyses of a graph that change no value."""
