"""Time the C++ emulator and hls4ml's C++, each called from C++ with one event per call."""

import contextlib
import io
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import onnx

import gatefit
from benchmarks import networks
from benchmarks.peers import compile_with_hls4ml
from benchmarks.speed import MLP_WIDTHS, build_quantized_model
from benchmarks.tables import Result, format_range, format_table

_EVENT_COUNT = 200
_TIMING_PROGRAM = r"""
#include <cstdio>
#include <ctime>
#include "emulator/timed.hpp"
extern "C" void myproject_float(float*, float*);
using gatefit_timed::Emulator;
constexpr std::size_t n = Emulator::input_sizes[0], m = Emulator::output_sizes[0];

// The least CPU time an event over five rounds, each of at least 0.1 s.
template <class Real, class Run>
void measure(std::vector<float>& x, const char* path, Run run) {
  const std::size_t events = x.size() / n;
  std::vector<Real> y(events * m);
  double best = 1e9;
  for (int round = 0; round < 5; ++round) {
    const std::clock_t start = std::clock();
    double calls = 0;
    for (; std::clock() - start < CLOCKS_PER_SEC / 10; calls += events)
      for (std::size_t i = 0; i < events; ++i) run(&x[i * n], &y[i * m]);
    best = std::min(best, (std::clock() - start) * 1e6 / CLOCKS_PER_SEC / calls);
  }
  std::printf("%f\n", best);
  std::FILE* file = std::fopen(path, "wb");
  std::fwrite(y.data(), sizeof(Real), y.size(), file);
  std::fclose(file);
}

int main() {
  std::vector<float> x(EVENTS * n);
  if (!std::fread(x.data(), 4, x.size(), std::fopen("x", "rb"))) return 1;
  Emulator emulator;
  measure<double>(x, "ours", [&](float* in, double* out) { emulator.run(in, out); });
  measure<float>(x, "theirs", myproject_float);
}
"""


def _compile_keras_with_hls4ml(model, directory):
    import hls4ml

    with contextlib.redirect_stdout(io.StringIO()):
        config = hls4ml.utils.config_from_keras_model(model, granularity="name", backend="Vitis")
        hls4ml.converters.convert_from_keras_model(
            model, output_dir=directory, hls_config=config, backend="Vitis"
        ).compile()


def _build_keras_models():
    """Return an image CNN, a pulse CNN and an LSTM with untrained weights."""
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)
    convolutions = [layers.Conv2D(8, 3, activation="relu") for _ in range(2)]
    cnn = [keras.Input((12, 12, 1)), *convolutions, layers.MaxPooling2D(), layers.Flatten(), layers.Dense(5)]
    pulse = [keras.Input((13, 1)), layers.Conv1D(3, 3, activation="relu"), layers.Conv1D(1, 11)]
    lstm = [keras.Input((5, 1)), layers.LSTM(10), layers.Dense(1)]
    return map(keras.Sequential, (cnn, pulse, lstm))


def _measure_model(name, model, x):
    """Time both emulators on `model` and return its table row."""
    design, x = gatefit.compile(model, x, name="timed"), np.float32(x[:_EVENT_COUNT])
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        (compile_with_hls4ml if isinstance(model, Path) else _compile_keras_with_hls4ml)(
            model, str(directory / "hls")
        )
        (library,) = directory.glob("hls/firmware/*.so")
        (directory / "emulator").mkdir()
        for file_name, text in design.architecture.generate_emulator(design.name).items():
            (directory / file_name).write_text(text)
        (directory / "timing.cpp").write_text(_TIMING_PROGRAM)
        x.tofile(directory / "x")
        build_command = [
            "g++",
            "-std=c++17",
            "-O2",
            f"-DEVENTS={len(x)}",
            "timing.cpp",
            library,
            "-o",
            "timing",
        ]
        subprocess.run(build_command, cwd=directory, check=True)
        gatefit_microseconds, hls4ml_microseconds = map(
            float, subprocess.check_output("./timing", cwd=directory).split()
        )
        expected = design.predict(x)
        assert np.array_equal(np.fromfile(directory / "ours"), expected.ravel())
        hls4ml_outputs = np.fromfile(directory / "theirs", np.float32)
    correlation = np.corrcoef(hls4ml_outputs, expected.ravel())[0, 1]
    return [
        name,
        f"{gatefit_microseconds:.2f} µs",
        f"{hls4ml_microseconds:.1f} µs",
        f"{hls4ml_microseconds / gatefit_microseconds:.0f}",
        f"{correlation:.3f}",
    ]


def cpp_rate():
    """Compare the time per event of the C++ emulator and hls4ml."""
    rng, jets = np.random.default_rng(0), np.load(networks.MODEL_DIRECTORY / "inputs/jets16-x.npy")
    with tempfile.TemporaryDirectory() as directory:
        onnx.save(build_quantized_model(MLP_WIDTHS), mlp := Path(directory, "mlp.onnx"))
        cnn, pulse, lstm = _build_keras_models()
        rows = [
            _measure_model("16-64-32-32-5 MLP, 8 bits", mlp, jets),
            _measure_model(
                "jet-qonnx.onnx, with its softmax", networks.MODEL_DIRECTORY / "onnx/jet-qonnx.onnx", jets
            ),
            _measure_model("jet-float.onnx at 1%, without it", networks.jet().path, jets),
            _measure_model(
                "CNN on 12 × 12, of 8 and 8 filters, at 1%", cnn, rng.normal(size=(1000, 12, 12, 1))
            ),
            _measure_model("CNN on 13 samples, of 42 weights, at 1%", pulse, rng.normal(size=(2000, 13, 1))),
            _measure_model("LSTM of 10 over 5 samples, at 1%", lstm, rng.normal(size=(2000, 5, 1))),
        ]
    speedup = f"{format_range([row[3] for row in rows])} times faster"
    return Result(
        format_table(["Model", "gatefit", "hls4ml", "Times faster", "Correlation of the outputs"], rows),
        [("The C++ emulator on single events, against hls4ml", speedup, "timed")],
    )
