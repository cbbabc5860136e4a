"""The quantized model, which every rebuild of a design shares, and the state of its streams."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from gatefit.emulation.emulator import Emulator
from gatefit.emulation.streams import StreamEmulator
from gatefit.errors import GatefitError
from gatefit.ir.accuracy import Accuracy
from gatefit.ir.arrays import Array
from gatefit.ir.graph import Graph
from gatefit.ir.loadable import replace_weight_image
from gatefit.ir.serialization import compute_graph_hash


class StreamState:
    """The state of each channel of a stream. `Design.predict` updates it in place."""

    def __init__(self) -> None:
        self.owner: tuple[str, int] | None = None
        self.tensors: list[Array] = []


@dataclass(frozen=True, eq=False)
class QuantizedModel:
    """A fixed-point graph with its measured error.

    `examples` are a few events for the test bench. A weight set must match `window` and `structure`.
    `columns` has the column names of each input that was read from a table. `sizes` has the magnitudes of the
    layers' values, for the report.
    """

    name: str
    graph: Graph
    accuracy: Accuracy
    examples: list[Array]
    stream: bool = False
    window: int | None = None
    structure: str | None = None
    columns: dict[str, list[str]] = field(default_factory=dict)
    sizes: dict[str, Any] | None = None

    @cached_property
    def hash(self) -> str:
        return compute_graph_hash(self.graph)

    @cached_property
    def _emulator_cache(self) -> Callable[[bytes], Emulator | StreamEmulator]:
        """A cached function that returns the emulator for a weight image."""

        @lru_cache(maxsize=512)
        def create_emulator(image: bytes) -> Emulator | StreamEmulator:
            graph = replace_weight_image(self.graph, np.frombuffer(image, np.int64)) if image else self.graph
            return StreamEmulator(graph) if self.stream else Emulator(graph)

        return create_emulator

    def compute_outputs(
        self,
        inputs: list[Array],
        images: list[Array] | None = None,
        state: StreamState | None = None,
        threads: int | None = None,
    ) -> tuple[list[Array], dict[str, int]]:
        """Return the outputs, and each layer's saturation count.

        The weight sets in `images` are applied round-robin along axis 0.
        """
        keys = [image.astype(np.int64).tobytes() for image in images or []]
        keys = keys[:1] or [b""] if len(set(keys)) < 2 else keys
        if state and state.owner not in (None, (self.hash, len(inputs[0]))):
            raise GatefitError(
                "state belongs to another design or to another number of channels: its (hash, channels) is "
                f"{state.owner}, and this call has {(self.hash, len(inputs[0]))}. Pass a new StreamState()."
            )
        final_states, results, counts = [], [], Counter[str]()
        for offset, key in enumerate(keys):
            emulator, event_slice = self._emulator_cache(key), slice(offset, None, len(keys))
            set_inputs = [x[event_slice] for x in inputs]
            if isinstance(emulator, StreamEmulator):
                final_states.append(
                    [x[event_slice].copy() for x in state.tensors]
                    if state and state.owner
                    else emulator.create_state(len(set_inputs[0]))
                )
                outputs, saturations = emulator.compute_outputs(set_inputs, final_states[-1], threads)
            else:
                outputs, saturations = emulator.compute_outputs(set_inputs, threads)
            results.append(outputs)
            counts.update(saturations)
        if state:
            state.owner, state.tensors = (self.hash, len(inputs[0])), _interleave_arrays(final_states)
        return _interleave_arrays(results), dict(counts)


def _interleave_arrays(groups: list[list[Array]]) -> list[Array]:
    if len(groups) == 1:
        return groups[0]
    outputs = [np.empty((sum(map(len, arrays)), *arrays[0].shape[1:])) for arrays in zip(*groups)]
    for offset, arrays in enumerate(groups):
        for output, array in zip(outputs, arrays):
            output[offset :: len(groups)] = array
    return outputs
