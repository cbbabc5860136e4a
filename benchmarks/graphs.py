"""Measure an interaction network of width 16 on TrackML's edge graphs, with capacity for a full event."""

import time
from pathlib import Path

import numpy as np

import gatefit
from benchmarks.tables import Result, format_table
from gatefit.layers.activations import relu
from gatefit.layers.arithmetic import add, rescale
from gatefit.layers.indexed import gather, scatter
from gatefit.layers.normalization import layer_norm
from gatefit.layers.shapes import concat

GRAPH_DIRECTORY = Path(__file__).resolve().parents[2] / "shared/data/trackml/graphs"
CAPACITY = {"hits": 18_000, "edges": 100_000}
WIDTH, STEPS = 16, 8


def build_interaction_network(normalized, width=WIDTH, steps=STEPS):
    """Build an untrained network with `steps` message-passing steps and optional layer normalisation."""
    sketch = gatefit.Sketch("gnn")

    def build_mlp(name, operands):
        x = concat(operands, 0)
        for k in range(2):
            x = sketch.dense(f"{name}{k}", x, width)
            x = relu(layer_norm(x, -1, 1e-2) if normalized else x)
        return x

    hits, edges = sketch.input("hits", (3,)), sketch.input("edges", (2,))

    def gather_endpoints(x):
        return [gather(x, edges, 0), gather(x, edges, 1)]

    h = build_mlp("node_encoder", [rescale(hits, np.array([2.0**-9, 1, 2.0**-9]))])
    e = build_mlp("edge_encoder", gather_endpoints(h))
    for _ in range(steps):
        e = add(e, build_mlp("edge", [e, *gather_endpoints(h)]))
        h = add(h, build_mlp("node", [h, *(rescale(scatter(e, edges, k, hits), 0.125) for k in (0, 1))]))
    return sketch.network(score=sketch.dense("score", build_mlp("classifier", [e, *gather_endpoints(h)]), 1))


def graph_hardware():
    """Measure area, latency, error and compile time with one and two lanes."""
    files = [np.load(path) for path in sorted(GRAPH_DIRECTORY.glob("*.npz"))]
    events, rows = [[file["hits"], file["edges"].T] for file in files], []
    rng, hit_count = np.random.default_rng(0), CAPACITY["hits"]
    full_event = [rng.choice(events[0][0], hit_count), rng.integers(hit_count, size=(CAPACITY["edges"], 2))]
    for normalized in (False, True):
        model, start = build_interaction_network(normalized), time.process_time()
        design = gatefit.compile(model, events[:40], capacity=CAPACITY, device="stratix10")
        seconds = time.process_time() - start
        actual, expected = (
            np.concatenate(design.predict(events[40:])),
            np.concatenate([model.predict(e) for e in events[40:]]),
        )
        error = np.sqrt(np.mean((actual - expected) ** 2)) / expected.std()
        for lanes in (1, 2):
            rebuilt = design.rebuild(lanes=lanes)
            if not rows:
                rebuilt.verify(full_event)
            report = rebuilt.report
            utilizations = (
                f"{utilization:.1%}" for utilization in report["estimate"]["share_of_device"].values()
            )
            timing = report["last_beat_cycles"], f"{report['latency_ns'] / 1e6:.2f}"
            rows.append(
                [
                    "LayerNorm" if normalized else "Plain",
                    lanes,
                    *utilizations,
                    *timing,
                    f"{error:.2%}",
                    f"{seconds:.0f}",
                ]
            )
    headings = ["Network", "Lanes", "LUT", "FF", "DSP", "RAM", "Cycles", "ms", "Error", "Compile, CPU s"]
    figure = f"A {WIDTH}-wide graph network of {STEPS} steps on {CAPACITY['edges']:,} edges"
    _, _, luts, _, _, ram, _, milliseconds, *_ = rows[0]
    value = f"{milliseconds} ms in {luts} of a Stratix 10's LUTs and {ram} of its RAM"
    return Result(format_table(headings, rows), [(figure, value, "estimated")])
