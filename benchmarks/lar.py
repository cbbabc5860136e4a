"""Run the liquid-argon study and compare it with the published results."""

import tempfile
import time
import timeit

import numpy as np

import gatefit
from benchmarks.networks import MODEL_DIRECTORY
from benchmarks.tables import Result, format_table
from gatefit.studies import lar
from gatefit.studies.lar.pulse import build_pulse, read_pulse

# σ and the 98% range in MeV, from Lettau's text.
PUBLISHED_RESULTS = {
    "optimal_filter": (83, 18_400),
    "cnn2_99": (86, 1_790),
    "cnn2_391": (83, 800),
    "cnn3_396": (89, 920),
    "tcnn3_376": (83, 920),
}
SEARCH_CONFIG = {
    "train": {"networks": ["cnn2_391"], "steps": 600, "seeds": 2, "built_seeds": 2, "search_trials": 10},
    "scans": {"weight_bits": list(range(18, 8, -1)), "activation_bits": [18, 16, 14, 12, 10]},
    "firmware": {"method": "searched"},
}


def _format_resolution(method):
    """Return the table cells for σ and the two 98% ranges of `method`, in MeV."""
    ranges = [round(1000 * method[key]) for key in ("range98_gev", "range98_close_gev")]
    return [f"{1000 * method['sigma_gev']:.1f} ± {1000 * method['sigma_gev_error']:.1f}", *ranges]


def describe_run(results):
    firmware, methods = results["firmware"], results["methods"]
    rows = [
        [
            f"`{name}`",
            m["parameters"],
            *_format_resolution(m),
            f"{m['auc']:.3f}",
            *PUBLISHED_RESULTS.get(name, ("", "")),
        ]
        for name, m in methods.items()
    ]
    headings = [
        "Method",
        "Parameters",
        "σ",
        "98% range",
        "Gaps under 20",
        "AUC",
        "Published σ",
        "Published range",
    ]
    own_sigmas, nominal_sigmas = (
        [1000 * cell[key]["sigma_gev"] for cell in results["cells"]] for key in ("own", "nominal")
    )
    runs = "; ".join(
        f"{run['samples']:,} samples on {run['channels']} channels in {run['simulator']}"
        for run in firmware["simulations"].values()
    )
    firmware_rows = [
        ["Channels", f"{firmware['channels']}, at {firmware['clock_mhz']} MHz"],
        ["Latency, estimated", f"{firmware['latency_ns']:.0f} ns"],
        ["DSP blocks, estimated", f"{firmware['dsp']:,} ({firmware['dsp_fraction']:.0%})"],
        ["ALMs, estimated", f"{firmware['alm_fraction']:.0%}"],
        ["Flip-flops, estimated, with those inside DSP blocks", f"{firmware['ff_fraction']:.0%}"],
        ["RMS of (firmware − float) / float", f"{firmware['relative_rms']:.3%}"],
        ["Differing bits", f"{firmware['mismatches']} ({runs})"],
        [
            f"σ of {len(own_sigmas)} varied cells, with their own weights",
            f"{min(own_sigmas):.0f} to {max(own_sigmas):.0f} MeV",
        ],
        [
            "The same, with the nominal cell's weights",
            f"{min(nominal_sigmas):.0f} to {max(nominal_sigmas):,.0f} MeV",
        ],
    ]
    cases = (
        format_table(headings, rows)
        + "\n\n"
        + format_table([f"Firmware of `{firmware['method']}`", ""], firmware_rows)
    )
    cnn, baseline = methods[firmware["method"]], methods["optimal_filter"]
    range_ratio = baseline["range98_close_gev"] / cnn["range98_close_gev"]
    sigma_ratio = cnn["sigma_gev"] / baseline["sigma_gev"]
    value = f"σ {sigma_ratio:.2f} times as wide; close hits {range_ratio:.0f} times narrower"
    return Result(cases, [("Liquid argon: the built CNN against the optimal filter", value, "test hits")])


def lar_run():
    """Run the full study and simulate its firmware."""
    with tempfile.TemporaryDirectory() as directory:
        return describe_run(lar.run(directory, {"firmware": {"simulate_all": True}}))


def describe_search(results):
    (filters, kernel, _), (_, second_kernel, dilation) = results["training"]["searched"]["layers"]
    names = {
        "cnn2_391": ("`cnn2_391`", 375),
        "searched": (
            f"{filters} filters of {kernel}, then {second_kernel} at dilation {dilation}",
            filters * (kernel + second_kernel),
        ),
    }
    rows = [[*names[name], *_format_resolution(results["methods"][name])] for name in names]
    text = format_table(["Network", "Multipliers", "σ", "98% range", "Gaps under 20"], rows)
    for kind, scan in results["scans"].items():
        points = scan["points"]
        lines = [
            [label, *(round(1000 * point[key]) for point in points)]
            for label, key in (("σ", "sigma_gev"), ("98% range", "range98_gev"))
        ]
        text += "\n\n" + format_table([f"`{kind}`", *(str(point["bits"]) for point in points)], lines)
    searched_sigma, published_sigma = (
        results["methods"][name]["sigma_gev"] for name in ("searched", "cnn2_391")
    )
    sigma_ratio = searched_sigma / published_sigma
    value = f"{names['searched'][1] / 375:.2f} of the multipliers; σ {sigma_ratio:.2f} times as wide"
    return Result(text, [("Liquid argon: the searched CNN against `cnn2_391`", value, "test hits")])


def lar_search():
    """Compare the CNN found by architecture search with `cnn2_391`, and scan its bit widths."""
    with tempfile.TemporaryDirectory() as directory:
        lar.simulate(directory, SEARCH_CONFIG)
        lar.train(directory)
        return describe_search(lar.evaluate(directory))


def lar_simulator():
    """Time the simulator, and check it against the tabulated pulse and a published LSTM."""
    crossing_count = 10_000_000
    seconds = min(
        timeit.repeat(lambda: lar.simulate_cell(crossing_count), timer=time.process_time, number=1, repeat=3)
    )
    difference = (
        build_pulse(lar.Cell()).compute_samples()
        - read_pulse(MODEL_DIRECTORY.parent / "lar/pulse.dat").compute_samples()
    )
    x = lar.simulate_cell(8000, beam=lar.Beam(max_gev=5)).adc[None, :, None] / 1024
    design = gatefit.compile(MODEL_DIRECTORY / "keras/lar-lstm.json", x, stream=True)
    sample_count = design.verify(x[:, :200]).events
    cases = (
        f"The pulse's samples differ from the table's by at most {np.abs(difference).max():.1%} of the "
        "peak.\nOn the 5 GeV sample, Chiedde's published LSTM streams with an error of "
        f"{design.report['error']['rms']:.2%} at a tolerance of 1%,\n"
        f"and no bit differs in {sample_count} simulated samples."
    )
    rate = f"{crossing_count / seconds / 1e6:.0f} million crossings a CPU second"
    return Result(cases, [("Liquid argon: the simulator", rate, "timed")])
