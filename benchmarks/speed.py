"""Compare compile time and emulation rate with the peers, each on one thread."""

import itertools
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from threadpoolctl import threadpool_limits

import gatefit
from benchmarks import networks
from benchmarks.peers import compile_with_hls4ml, generate_alkaid_verilog, trace_hgq_model, trace_with_alkaid
from benchmarks.stopwatch import time_command
from benchmarks.tables import Result, format_range, format_table

MLP_WIDTHS = (16, 64, 32, 32, 5)
_QUANT_TEMPLATE = (
    'qonnx.custom_op.general.Quant<signed={}, narrow=0, rounding_mode="FLOOR">({}, {}, zero, eight)'
)


def _build_onnx_model(input_shape, output_shape, lines, weights):
    header = '<ir_version: 8, opset_import: ["": 13, "qonnx.custom_op.general": 1]>'
    ports = f"(float[1,{input_shape}] x) => (float[1,{output_shape}] y)"
    model = onnx.parser.parse_model(f"{header} model {ports} {{ {' '.join(lines)} }}")
    constants = {"zero": 0, "eight": 8, "step": 1 / 32, "fine": 1 / 128} | weights
    # Each use gets its own constant, as the peers' tools expect.
    for node_index, node in enumerate(model.graph.node):
        for input_index, name in enumerate(node.input):
            if name in constants:
                node.input[input_index] = unique_name = f"{name}_{node_index}"
                model.graph.initializer.append(
                    onnx.numpy_helper.from_array(np.float32(constants[name]), unique_name)
                )
    return model


def build_quantized_model(widths, convolution=False):
    """Build a QONNX model with 8-bit weights and activations.

    A single matrix has uniform weights; a deeper network has the normal weights of an initialiser.
    """
    rng, weights, lines = np.random.default_rng(0), {}, [f"a0 = {_QUANT_TEMPLATE.format(1, 'x', 'step')}"]
    for k, (n, m) in enumerate(itertools.pairwise(widths)):
        is_last, shape = k == len(widths) - 2, (m, n, 3, 3) if convolution else (n, m)
        values = (
            rng.uniform(-1, 1, shape)
            if len(widths) == 2
            else rng.normal(0, (n * 9**convolution) ** -0.5, shape)
        )
        weights[f"w{k}"] = np.floor(values * 128).clip(-128, 127) / 128
        operator = (
            "Conv<kernel_shape=[3,3], strides=[1,1], pads=[0,0,0,0], dilations=[1,1], group=1>"
            if convolution
            else "MatMul"
        )
        lines += [
            f"q{k} = {_QUANT_TEMPLATE.format(1, f'w{k}', 'fine')}",
            f"{'y' if is_last else f'h{k}'} = {operator}(a{k}, q{k})",
        ]
        lines += (
            []
            if is_last
            else [f"r{k} = Relu(h{k})", f"a{k + 1} = {_QUANT_TEMPLATE.format(0, f'r{k}', 'step')}"]
        )
    image, side = ",{0},{0}" * convolution, 8 - 2 * (len(widths) - 1)
    return _build_onnx_model(
        f"{widths[0]}{image.format(8)}", f"{widths[-1]}{image.format(side)}", lines, weights
    )


def measure_min_seconds(run_count, function):
    """Return the minimum wall time of `run_count` calls to `function`, on one thread."""
    durations = []
    with threadpool_limits(1):
        for _ in range(run_count):
            start = time.perf_counter()
            function()
            durations.append(time.perf_counter() - start)
    return min(durations)


def _measure_compile_time(name, widths, directory):
    onnx.save(build_quantized_model(widths), path := Path(directory, "model.onnx"))
    command_seconds, gigabytes, _ = time_command("compile", path, "-o", Path(directory, name))
    if widths[0] > 64:
        return [name, "", "not run", "", f"{command_seconds:.1f} s", f"{gigabytes:.2f} GB", ""]
    design = gatefit.compile(path)
    gatefit_seconds = measure_min_seconds(4, lambda: gatefit.compile(path).write(Path(directory, name)))
    graph, cycles = design.static_model.graph, design.report["latency_cycles"]
    alkaid_seconds = measure_min_seconds(2, lambda: generate_alkaid_verilog(trace_with_alkaid(graph), cycles))
    cold_seconds, *_ = time_command(
        "compile", path, "-o", Path(directory, name), NUMBA_CACHE_DIR=f"{directory}/{name} cache"
    )
    time_cells = [
        f"{gatefit_seconds:.2f} s",
        f"{alkaid_seconds:.2f} s",
        f"{alkaid_seconds / gatefit_seconds:.1f}",
        f"{command_seconds:.1f} s",
    ]
    return [name, *time_cells, f"{gigabytes:.2f} GB", f"{cold_seconds:.0f} s"]


def compile_time():
    """Time compilation in a warm process, from the command line, and with an empty Numba cache."""
    cases = {"64 × 64 matrix": (64, 64), "16-64-32-32-5 MLP": MLP_WIDTHS, "256 × 256 matrix": (256, 256)}
    gatefit.compile(build_quantized_model((4, 4, 4))).report  # noqa: B018
    with tempfile.TemporaryDirectory() as directory:
        rows = [_measure_compile_time(name, widths, directory) for name, widths in cases.items()]
    headings = ["Model", "gatefit", "alkaid", "Times faster", "Command", "Its memory", "First-ever command"]
    speedup = f"{format_range([row[3] for row in rows if row[3]])} times faster"
    return Result(
        format_table(headings, rows), [("Compiling, against alkaid", speedup, "timed in a warm process")]
    )


def measure_predict_rates(design, logic, x, flat_events):
    """Assert that the outputs are bit-identical, then return both rates in events per second and
    their ratio.
    """
    assert np.array_equal(
        design.predict(x).reshape(len(flat_events), -1), logic.predict(flat_events, n_threads=1)
    )
    gatefit_rate = len(flat_events) / measure_min_seconds(5, lambda: design.predict(x, threads=1))
    alkaid_rate = len(flat_events) / measure_min_seconds(3, lambda: logic.predict(flat_events, n_threads=1))
    return [int(round(gatefit_rate, -3)), int(round(alkaid_rate, -3)), f"{gatefit_rate / alkaid_rate:.1f}"]


def _measure_hls4ml_rate(model, x):
    with tempfile.TemporaryDirectory() as directory:
        onnx.save(model, path := Path(directory, "model.onnx"))
        hls_model = compile_with_hls4ml(path, directory)
        return int(round(len(x) / measure_min_seconds(2, lambda: hls_model.predict(x)), -2))


def _build_predict_row(name, model, event_count, hls4ml=False):
    design = gatefit.compile(model)
    x = design.quantize_inputs(
        np.random.default_rng(1).normal(size=(event_count, *next(iter(design.inputs.values()))))
    )
    logic = (
        trace_hgq_model(model) if isinstance(model, Path) else trace_with_alkaid(design.static_model.graph)
    )
    return [
        name,
        *measure_predict_rates(design, logic, x, x.reshape(event_count, -1)),
        _measure_hls4ml_rate(model, x[:5000]) if hls4ml else "not run",
    ]


def predict_rate():
    """Compare the event rate of `predict` with those of alkaid and hls4ml."""
    rows = [
        _build_predict_row("16-64-32-32-5 MLP", build_quantized_model(MLP_WIDTHS), 200_000, hls4ml=True),
        _build_predict_row(
            "CNN on 8 × 8, of 8, 8 and 4 filters",
            build_quantized_model((1, 8, 8, 4), convolution=True),
            50_000,
        ),
    ]
    for name, event_count in (
        ("jet-small", 400_000),
        ("jet-large", 400_000),
        ("constituents32", 40_000),
        ("attention8", 20_000),
    ):
        rows.append(
            _build_predict_row(f"HGQ2 {name}", networks.MODEL_DIRECTORY / f"hgq2/{name}.keras", event_count)
        )
    figures = [
        (
            f"`predict` on {kind}, against alkaid",
            f"{format_range([row[3] for row in group_rows])} times faster",
            "timed",
        )
        for kind, group_rows in (("8-bit networks", rows[:2]), ("HGQ2 models", rows[2:]))
    ]
    return Result(format_table(["Model", "gatefit", "alkaid", "Times faster", "hls4ml"], rows), figures)


def _build_float_mlp(widths):
    rng, weights, lines = np.random.default_rng(0), {}, ["a0 = Identity(x)"]
    for k, (n, m) in enumerate(itertools.pairwise(widths)):
        weights[f"w{k}"] = rng.normal(0, (2 / n) ** 0.5, (n, m))
        lines += [
            f"h{k} = MatMul(a{k}, w{k})",
            f"y = Softmax(h{k})" if k == len(widths) - 2 else f"a{k + 1} = Relu(h{k})",
        ]
    return _build_onnx_model(widths[0], widths[-1], lines, weights), sum(w.size for w in weights.values())


def scaling():
    """Measure the time and peak memory of `gatefit compile` on float models of increasing size."""
    data_path, rows = networks.MODEL_DIRECTORY / "inputs/jets16-x.npy", []
    with tempfile.TemporaryDirectory() as directory:
        cases = [("jet-float.onnx", networks.MODEL_DIRECTORY / "onnx/jet-float.onnx", 4256)]
        for widths in (MLP_WIDTHS, (16, 128, 64, 48, 5), (16, 208, 112, 112, 5), (16, 256, 128, 128, 5)):
            model, weight_count = _build_float_mlp(widths)
            onnx.save(model, path := Path(directory, f"{weight_count}.onnx"))
            cases.append(("-".join(map(str, widths)), path, weight_count))
        for name, path, weight_count in cases:
            seconds, gigabytes, _ = time_command(
                "compile", path, "--data", data_path, "-o", Path(directory, "firmware")
            )
            rows.append([name, weight_count, f"{seconds:.1f} s", f"{gigabytes:.2f} GB"])
    figure = ("`gatefit compile` on a float jet tagger", rows[0][2], "timed")
    return Result(format_table(["Float model", "Weights", "Command", "Its memory"], rows), [figure])
