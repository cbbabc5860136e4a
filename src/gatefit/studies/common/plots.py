"""Figures for a study's report. They do not use pyplot's global state."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure


def create_axes(x_label: str, y_label: str, **settings: Any) -> tuple[Figure, Axes]:
    """Return a figure with one pair of labelled axes. `settings` are passed to `Axes.set`."""
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.add_subplot()
    axes.set(xlabel=x_label, ylabel=y_label, **settings)
    axes.tick_params(which="both", direction="in", top=True, right=True)
    axes.grid(alpha=0.25)
    return figure, axes


def add_legend(figure: Figure) -> Figure:
    figure.legend(loc="outside right upper", frameon=False, fontsize="small")
    return figure


def plot_curves(
    lines: Mapping[str, Any], x_label: str, y_label: str, marker: str = "", **settings: Any
) -> Figure:
    """Plot `lines`, which maps each name to (x values, y values)."""
    figure, axes = create_axes(x_label, y_label, **settings)
    for name, (x_values, y_values) in lines.items():
        axes.plot(np.array(x_values, float), np.array(y_values, float), marker=marker, label=name)
    return add_legend(figure)


def plot_roc_curves(rocs: Mapping[str, Any], **settings: Any) -> Figure:
    """Plot `rocs`, which maps each name to a `statistics.Roc` or to its stored list."""
    lines = {name: (curve[1], curve[0]) for name, curve in rocs.items()}
    return plot_curves(lines, "Background efficiency", "Signal efficiency", **{"xscale": "log", **settings})


def plot_profiles(
    profiles: Mapping[str, Mapping[str, Any]], x_label: str, y_label: str, **settings: Any
) -> Figure:
    """Plot `profiles` with error bars. Each is a result of `statistics.compute_binned_metric`."""
    figure, axes = create_axes(x_label, y_label, **settings)
    for name, bins in profiles.items():
        edges, value, error = (np.array(bins[key], float) for key in ("edges", "value", "error"))
        half_widths = np.diff(edges) / 2
        axes.errorbar(
            edges[:-1] + half_widths, value, error, half_widths, "o", markersize=3, linewidth=1, label=name
        )
    return add_legend(figure)
