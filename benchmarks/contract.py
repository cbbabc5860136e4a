"""Measure the area cost and the error reduction of enforcing the tolerance on stress events."""

import numpy as np

import gatefit
from benchmarks import networks
from benchmarks.area import TOLERANCES
from benchmarks.tables import Result, compute_geometric_mean, format_table
from gatefit.ir.evaluate import evaluate_graph
from gatefit.readers.model import read_model

_MAX_ZEROED_INPUTS = 64


def _measure_faults(design, graph, test_events):
    """Return the error with all inputs shuffled, and with the worst one zeroed."""
    scale, rows = (
        evaluate_graph(graph, [test_events])[0].std(axis=0),
        test_events.reshape(len(test_events), -1),
    )

    def compute_error(faulty_rows):
        events = faulty_rows.reshape(test_events.shape)
        differences = design.predict(events) - evaluate_graph(graph, [events])[0]
        return (np.sqrt((differences**2).mean(axis=0)) / scale).max()

    columns = np.arange(rows.shape[1])
    zeroed_error = max(compute_error(rows * (columns != index)) for index in columns[:_MAX_ZEROED_INPUTS])
    return compute_error(np.random.default_rng(0).permuted(rows, axis=0)), zeroed_error


def contract_cost():
    """Compare LUT estimates and errors on faulty inputs with `robust=True` and `robust=False`."""
    rows, ratios = [], []
    for build_network in networks.TUNING_NETWORKS + networks.HELD_OUT_NETWORKS:
        network = build_network()
        graph, cells = read_model(network.path).graph, []
        for tolerance in TOLERANCES:
            designs = [
                gatefit.compile(network.path, network.data, tolerance=tolerance, max_dsp=0, robust=robust)
                for robust in (True, False)
            ]
            robust_luts, non_robust_luts = (design.report["estimate"]["lut"] for design in designs)
            ratios.append(robust_luts / non_robust_luts)
            cells.append(f"{ratios[-1]:.2f}")
            if tolerance == 0.01:
                errors = zip(*(_measure_faults(design, graph, network.test) for design in designs))
                fault_cells = [
                    f"{robust_error:.1%} / {non_robust_error:.1%}"
                    for robust_error, non_robust_error in errors
                ]
        rows.append([build_network.__name__, *cells, *fault_cells])
    headings = ["Network", *(f"LUTs at {x:.1%}" for x in TOLERANCES), "Shuffled", "One input zeroed"]
    summary = f"{compute_geometric_mean(ratios):.2f} (geometric mean; {min(ratios):.2f} to {max(ratios):.2f})"
    return Result(
        format_table(headings, rows),
        [("LUTs by default, over those with `robust=False`", summary, "estimated")],
    )
