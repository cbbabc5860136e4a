"""Time QKeras training. Run this script in QKeras's virtual environment.

Usage: `python qkeras_training.py EVENTS.npz RUNS EPOCHS BATCH BITS OUTPUT.json`.
"""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np
import qkeras
import tensorflow as tf


def run(events, seed, epochs, batch, bits):
    """Train the CNN from `seed` and return its lowest validation loss."""
    tf.keras.utils.set_random_seed(seed)
    quantizers = {
        "kernel_quantizer": qkeras.quantized_bits(bits, 1, alpha=1),
        "bias_quantizer": qkeras.quantized_bits(bits, 1, alpha=1),
    }
    model = tf.keras.Sequential(
        [
            tf.keras.Input(events["x"].shape[1:]),
            qkeras.QActivation(qkeras.quantized_bits(bits, 2)),
            qkeras.QConv1D(8, 7, **quantizers),
            qkeras.QActivation(qkeras.quantized_relu(bits, 2)),
            qkeras.QConv1D(1, 5, **quantizers),
        ]
    )
    model.compile(tf.keras.optimizers.legacy.Adam(3e-3), "mse", steps_per_execution=32)
    validation_set = events["held_x"], events["held_y"]
    history = model.fit(events["x"], events["y"], batch, epochs, verbose=0, validation_data=validation_set)
    return min(history.history["val_loss"])


def main(path, runs, epochs, batch, bits, output):
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    events = dict(np.load(path))
    run(events, 0, 1, int(batch), int(bits))
    start = time.process_time()
    losses = [run(events, seed, int(epochs), int(batch), int(bits)) for seed in range(int(runs))]
    Path(output).write_text(json.dumps({"seconds": time.process_time() - start, "losses": losses}))


if __name__ == "__main__":
    main(*sys.argv[1:])
