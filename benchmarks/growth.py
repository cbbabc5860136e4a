"""Time every command and public function at a small size, a typical size and ten times the typical size."""

import tempfile
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
import pyarrow
import pyarrow.parquet
import uproot

import gatefit
from benchmarks.graphs import build_interaction_network
from benchmarks.stopwatch import START_MARKER, time_command, time_python
from benchmarks.tables import Result, format_table
from gatefit.layers.activations import relu

FEATURE_COUNT = 12
IMPORT_CODE = "import gatefit, os, numpy as np; from gatefit import compile, train, load, read_data"
LOAD_DESIGN_CODE, LOAD_ARRAYS_CODE = (
    "design = load('firmware')",
    "x, y = np.load('x.npy'), np.load('y.npy'); short = dict(epochs=5, loss='mse')",
)
PINS = {"clk": "G2", "uart_clk": "F2", "rst": "R1", "uart_tx": "L4", "failed": "B2"}
SEARCH_TEMPLATE = """model = "model.onnx"
data = "x.npy"
labels = "y.npy"
method = "grid"
trials = {}
[space]
bits = [3, 4, 5, 6, 7, 8]
seed = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
[train]
epochs = 5
loss = "mse"
"""


def build_mlp(weight_count):
    """Build a network with two hidden layers of equal width and approximately `weight_count` weights."""
    width = max(2, round(((FEATURE_COUNT + 1) ** 2 / 4 + weight_count) ** 0.5 - (FEATURE_COUNT + 1) / 2))
    sketch = gatefit.Sketch("net")
    h = sketch.input("x", (FEATURE_COUNT,))
    for layer in range(2):
        h = relu(sketch.dense(f"d{layer}", h, width))
    return sketch.network(y=sketch.dense("out", h, 1))


def write_inputs(weights=400, events=2000, **compile_options):
    """Write a model and data to the working directory, and firmware if `compile_options` are given."""
    x = np.random.default_rng(7).normal(size=(events, FEATURE_COUNT)).astype(np.float32)
    np.save("x.npy", x)
    np.save("y.npy", np.tanh(x[:, :1] * x[:, 1:2]))
    build_mlp(weights).save("model.onnx")
    if compile_options:
        self_test = compile_options.pop("self_test", False)
        gatefit.compile("model.onnx", x[:20_000], progress=False, **compile_options).write(
            "firmware", self_test=self_test
        )


def make_weight_count_setup(**compile_options):
    return lambda size: write_inputs(weights=size, **compile_options)


def make_event_count_setup(**compile_options):
    return lambda size: write_inputs(events=size, **compile_options)


def prepare_board_job(weight_count):
    write_inputs(weight_count, device="ecp5", clock_mhz=50, tolerance=0.1, self_test=True)
    Path("pins.lpf").write_text(
        "".join(f'LOCATE COMP "{port}" SITE "{site}";\n' for port, site in PINS.items())
    )


def prepare_data_files(event_count):
    write_inputs(events=event_count, tolerance=0.01)
    x = np.load("x.npy")
    columns = {f"f{k}": column for k, column in enumerate(x.T.copy())}
    np.savez_compressed("x.npz", x=x)
    np.savetxt("x.csv", x, "%.5g", ",", header=",".join(columns), comments="")
    pyarrow.parquet.write_table(pyarrow.table(columns), "x.parquet")
    with h5py.File("x.h5", "w") as hdf5, uproot.recreate("x.root") as root:
        hdf5["x"], root["tree"] = x, columns


def prepare_stream_job(sample_count):
    sketch = gatefit.Sketch("filter")
    h = relu(sketch.dense("hidden", sketch.input("x", (8,)), 10))
    sketch.network(y=sketch.dense("out", h, 1)).save("model.onnx")
    np.save("x.npy", x := np.random.default_rng(7).normal(size=(4, sample_count // 4, 1)))
    gatefit.compile("model.onnx", x[:, :5000], stream=True, window=8, progress=False).write("firmware")


def prepare_graph_job(edges):
    rng, hits = np.random.default_rng(7), edges // 5
    Path("events").mkdir()
    for k in range(3):
        positions = rng.normal(size=(hits, 3)) * [512, 1, 512]
        np.savez(f"events/{k}.npz", hits=positions, edges=rng.integers(hits, size=(edges, 2)))
    (model := build_interaction_network(normalized=False, width=4, steps=2)).save("model.onnx")
    gatefit.compile(model, "events", capacity={"hits": hits, "edges": edges}, progress=False).write(
        "firmware"
    )


def prepare_search_job(trial_count):
    write_inputs()
    Path("search.toml").write_text(SEARCH_TEMPLATE.format(trial_count))


def make_settings_setup(template):
    return lambda size: Path("settings.toml").write_text(template.format(size))


class Job(NamedTuple):
    """Calls to time at three sizes.

    `prepare(size)` writes the inputs to the working directory. Each of `calls` is a command line, or a pair
    of Python strings `(setup, timed statement)`.
    """

    unit: str
    sizes: tuple[int, int, int]
    prepare: Callable[[int], object]
    calls: list[str | tuple[str, str]]


JOBS = [
    Job(
        "weights",
        (100, 4000, 40_000),
        make_weight_count_setup(tolerance=0.01),
        [
            "compile model.onnx --data x.npy -o new",
            "compile model.onnx --data x.npy --interval 32 -o folded",
            "inspect model.onnx --data x.npy",
            "tradeoff model.onnx --data x.npy",
            "report firmware",
            "train model.onnx --data x.npy --labels y.npy --loss mse",
            "train model.onnx --data x.npy --labels y.npy --loss mse --max-luts 5000",
            (LOAD_ARRAYS_CODE, "compile('model.onnx', x).write('new')"),
            ("", "load('firmware').report"),
            (LOAD_DESIGN_CODE, "design.rebuild(interval=8).write('new', 'vhdl')"),
        ],
    ),
    Job(
        "weights",
        (50, 1000, 10_000),
        make_weight_count_setup(tolerance=0.01),
        ["verify firmware", (LOAD_DESIGN_CODE, "design.verify()")],
    ),
    Job(
        "weights",
        (50, 200, 2000),
        make_weight_count_setup(tolerance=0.01),
        [
            "synth firmware",
            (LOAD_DESIGN_CODE, "design.synthesize()"),
            (
                f"{LOAD_ARRAYS_CODE}; net = train('model.onnx', x, y, epochs=0, loss='mse', quantize=False)",
                "gatefit.refine(net, x, y)",
            ),
        ],
    ),
    Job(
        "weights",
        (50, 400, 4000),
        make_weight_count_setup(loadable_weights=True),
        [
            "weights firmware model.onnx -o new.hex",
            (LOAD_DESIGN_CODE, "design.weight_set('model.onnx').save('new.hex')"),
        ],
    ),
    Job(
        "weights",
        (30, 60, 600),
        prepare_board_job,
        [
            "bitstream firmware --pins pins.lpf -o test.bit",
            ("", "gatefit.make_bitstream('firmware', 'pins.lpf', 'test.bit')"),
        ],
    ),
    Job(
        "events",
        (1000, 200_000, 2_000_000),
        prepare_data_files,
        [
            "compile model.onnx --data x.npy -o new",
            "inspect model.onnx --data x.npy",
            "predict firmware x.npy -o out.npy",
            "predict firmware x.csv -o out.csv",
            "predict firmware x.root -o out.npz",
            *(("", f"read_data('x.{ending}')") for ending in ("npy", "npz", "h5", "parquet", "root", "csv")),
            *(
                (f"{LOAD_DESIGN_CODE}; {LOAD_ARRAYS_CODE}", f"design.{method}(x)")
                for method in ("predict", "saturated", "quantize_inputs")
            ),
        ],
    ),
    Job(
        "events",
        (500, 20_000, 200_000),
        make_event_count_setup(tolerance=0.01),
        [
            "verify firmware --data x.npy",
            "train model.onnx --data x.npy --labels y.npy --loss mse",
            (LOAD_ARRAYS_CODE, "train('model.onnx', x, y, loss='mse').predict(x)"),
        ],
    ),
    Job(
        "samples",
        (2000, 400_000, 4_000_000),
        prepare_stream_job,
        [
            "compile model.onnx --data x.npy --stream --window 8 -o new",
            "predict firmware x.npy -o out.npy",
        ],
    ),
    Job(
        "edges",
        (200, 10_000, 100_000),
        prepare_graph_job,
        [
            "compile model.onnx --data events --capacity edges={size} -o new",
            "predict firmware events -o scores",
            "verify firmware --data events/0.npz",
        ],
    ),
    Job(
        "trials",
        (2, 5, 50),
        prepare_search_job,
        [
            "search search.toml",
            "sweep model.onnx --data x.npy --labels y.npy --loss mse --epochs 5 --bits 4 --sparsity {shares}",
            (
                LOAD_ARRAYS_CODE,
                "gatefit.search('model.onnx', x, y, space=dict(seed=range({size})), method='grid', **short)",
            ),
            (
                LOAD_ARRAYS_CODE,
                "gatefit.sweep('model.onnx', x, y, bits=[4], sparsity=np.arange({size}) / 100, **short)",
            ),
        ],
    ),
    Job(
        "crossings",
        (100_000, 2_000_000, 20_000_000),
        make_settings_setup("[samples]\ntrain = {0}\ntest = {0}"),
        ["lar simulate -o study --config settings.toml"],
    ),
    Job(
        "showers",
        (200, 8000, 80_000),
        make_settings_setup("[simulator]\nshowers = {}"),
        ["showers simulate -o study --config settings.toml"],
    ),
    Job(
        "events",
        (5, 60, 600),
        make_settings_setup("[simulation]\nevents = {}"),
        ["tracks simulate -o study --config settings.toml"],
    ),
]


def _time_call(call, size):
    if isinstance(call, str):
        return time_command(
            *call.format(size=size, shares=",".join(str(k / 100) for k in range(size))).split()
        )
    setup, statement = call
    lines = [
        IMPORT_CODE,
        setup,
        f"print({START_MARKER!r}, flush=True)",
        statement.format(size=size),
        "os._exit(0)",
    ]
    return time_python("-c", "\n".join(lines))


def _time_job(job):
    """Return one tuple for each of `job.calls`, with its timing at each of `job.sizes`."""
    by_size = []
    for size in job.sizes:
        with tempfile.TemporaryDirectory() as directory, chdir(directory):
            job.prepare(size)
            by_size.append([_time_call(call, size) for call in job.calls])
    return list(zip(*by_size))


def _format_call(call):
    return (
        f"`gatefit {call.format(size='N', shares='...')}`"
        if isinstance(call, str)
        else f"`{call[1].format(size='n')}`"
    )


def _format_measurements(values, digits):
    """Format `values`, in bold if the last exceeds ten times the second (superlinear growth)."""
    text = " / ".join(f"{value:.{digits}f}" for value in values)
    return f"**{text}**" if values[2] > 10 * values[1] else text


def growth(jobs=JOBS):
    """Measure how the run time, peak memory and longest output gap of `jobs` scale with size."""
    rows, timings = [], []
    for job in jobs:
        sizes = f"{' / '.join(f'{size:,}' for size in job.sizes)} {job.unit}"
        for call, call_timings in zip(job.calls, _time_job(job)):
            timings.append(call_timings)
            rows.append(
                [
                    _format_call(call),
                    sizes,
                    _format_measurements([timing.seconds for timing in call_timings], 2),
                    _format_measurements([timing.gigabytes for timing in call_timings], 2),
                    f"{max(timing.silence for timing in call_timings):.1f}",
                ]
            )
            print(*rows[-1], flush=True)
    for call in ("demo", "--help"):
        with tempfile.TemporaryDirectory() as directory, chdir(directory):
            best = min(_time_call(call, 0) for _ in range(3))
        rows.append(
            [_format_call(call), "", f"{best.seconds:.2f}", f"{best.gigabytes:.2f}", f"{best.silence:.1f}"]
        )
    linear_count = sum(
        tenfold.seconds <= 10 * typical.seconds and tenfold.gigabytes <= 10 * typical.gigabytes
        for _, typical, tenfold in timings
    )
    max_output_gap = max(timing.silence for call_timings in timings for timing in call_timings)
    figures = [
        (
            "Jobs whose time and memory grow at most tenfold at ten times the size",
            f"{linear_count} of {len(timings)}",
            "timed",
        ),
        ("The longest that one of them shows nothing", f"{max_output_gap:.1f} s", "timed"),
        ("`gatefit --help`", f"{rows[-1][2]} s", "timed"),
    ]
    return Result(
        format_table(["Job", "Sizes", "Seconds", "Gigabytes", "Longest silence (s)"], rows), figures
    )
