"""Compile and simulate published models from their unmodified files."""

import time

import numpy as np

import gatefit
from benchmarks.networks import MODEL_DIRECTORY
from benchmarks.tables import Result, format_table
from gatefit.ir.evaluate import evaluate_graph
from gatefit.readers.model import read_model

_DATASET_BY_PREFIX = {
    "jet": "jets16",
    "constituents8-q": "constituents8-flat",
    "constituents8-i": "constituents8",
}
_SIMULATED_EVENT_COUNT = 2
# Simulators take many minutes to load a larger design, so it is folded further for them.
_MAX_SIMULATED_LUTS, _LUTS_PER_CYCLE = 100_000, 5000


def _load_events(path, graph):
    """Return `(events, labels)`: real data if it exists, or else random events. `labels` may be None."""
    for prefix, name in _DATASET_BY_PREFIX.items():
        if path.name.startswith(prefix):
            x, y = (np.load(MODEL_DIRECTORY / f"inputs/{name}-{suffix}.npy") for suffix in "xy")
            return x, None if path.parent.name == "hgq2" else y.argmax(axis=1) if y.ndim > 1 else y
    rng, (shape,) = np.random.default_rng(0), [(300, *node.shape) for node in graph.inputs.values()]
    if any(keyword in path.name for keyword in ("mnist", "svhn", "tfc", "wake")):
        return rng.random(shape, np.float32), None
    return np.float32(rng.poisson(1, shape) if "cicada" in path.name else rng.normal(size=shape)), None


def _measure_model(path):
    start = time.perf_counter()
    graph = read_model(path).graph
    read_seconds, (x, labels) = time.perf_counter() - start, _load_events(path, graph)
    start = time.perf_counter()
    design = gatefit.compile(path, x)
    report, compile_seconds, accuracy = design.report, time.perf_counter() - start, ""
    if labels is not None:
        scores = design.predict(x), evaluate_graph(graph, design.architecture.parse_events(x))[0]
        accuracy = " / ".join(f"{np.mean(y.argmax(axis=1) == labels):.1%}" for y in scores)
    if (luts := report["estimate"]["lut"]) > _MAX_SIMULATED_LUTS:
        design = design.rebuild(interval=report["interval"] * luts // _LUTS_PER_CYCLE)
    for hdl, simulator in (("verilog", "icarus"), ("vhdl", "ghdl")):
        design.verify(x[:_SIMULATED_EVENT_COUNT], hdl=hdl, simulator=simulator)
    error = "exact" if report["error"]["exact"] else f"{report['error']['rms']:.2%}"
    row = [
        f"{path.parent.name}/{path.name}",
        error,
        accuracy,
        report["interval"],
        report["estimate"]["lut"],
        report["estimate"]["dsp"],
    ]
    print(*row, f"{time.perf_counter() - start:.0f} s", flush=True)
    return [*row, f"{read_seconds:.2f} s", f"{compile_seconds:.1f} s", design.report["interval"]]


def shared_models():
    """Compile every published model and verify its Verilog and VHDL against `predict`."""
    paths = [
        path for kind in ("onnx", "keras", "hgq2") for path in sorted((MODEL_DIRECTORY / kind).iterdir())
    ]
    rows = [_measure_model(path) for path in paths if not path.name.endswith("_weights.h5")]
    headings = ["Model", "Error", "Accuracy", "Interval", "LUTs", "DSPs", "Read", "Compile"]
    figure = ("Published models whose Verilog and VHDL match `predict`", f"all {len(rows)}", "simulated")
    return Result(format_table([*headings, "Interval simulated"], rows), [figure])
