"""The identity of a search: the settings, data, functions and models that must be unchanged to resume it."""

import json
import os
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from joblib.hashing import NumpyHasher

from gatefit.driver.fingerprints import (
    FunctionFingerprint,
    hash_graph,
    hash_graph_parts,
    hash_repr,
    hash_value,
)
from gatefit.ir.graph import Graph
from gatefit.networks.network import iter_matrices
from gatefit.readers.graph_events import list_event_files
from gatefit.readers.input_binding import load_if_path
from gatefit.training.checkpoints import hash_device_file
from gatefit.tuning.space import Interval
from gatefit.tuning.trials import Trial


def to_json_value(value: Any) -> Any:
    """Return a JSON-serialisable form of `value` that is the same in every process."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return getattr(value, "__name__", type(value).__name__) if callable(value) else repr(value)


def _load_files(data: Any) -> Any:
    """Return `data` with each path, at any depth, replaced by the events in that file or directory."""
    if isinstance(data, str | os.PathLike):
        return _load_files(list_event_files([data])) if Path(data).is_dir() else load_if_path(data)
    if isinstance(data, Mapping):
        return {name: _load_files(item) for name, item in data.items()}
    return [_load_files(item) for item in data] if isinstance(data, list | tuple) else data


class _Format1Hasher(NumpyHasher):  # type: ignore[misc]
    """`joblib.hash`, with a table that was read from a file hashed as a plain array, as format 1 had it."""

    def save(self, value: Any) -> None:
        is_named_array = isinstance(value, np.ndarray) and hasattr(value, "column_names")
        super().save(np.asarray(value) if is_named_array else value)


class SearchIdentity:
    """The content of search.json. `data` is `[x, y, data keywords]`."""

    def __init__(
        self, settings: Mapping[str, Any], data: list[Any], trainer: Callable[..., Any] | None
    ) -> None:
        self._settings = json.loads(json.dumps(settings, default=to_json_value))
        self._data = data
        functions = {name: value for name, value in settings.items() if callable(value)} | {
            "trainer": trainer
        }
        hardware_options = [settings.get("hardware")]
        for name, values in settings["space"].items():
            if not isinstance(values, Interval):
                functions |= {f"space[{name!r}][{index}]": x for index, x in enumerate(values) if callable(x)}
                hardware_options += values if name == "hardware" else []
        self._functions = {name: FunctionFingerprint(function) for name, function in functions.items()}
        self._device_files = [hash_device_file(hardware) for hardware in hardware_options]

    @cached_property
    def _values(self) -> dict[str, Any]:
        data = hash_value(_load_files(self._data))
        return {**self._settings, "data": data, "device file": self._device_files}

    def to_record(self) -> dict[str, Any]:
        functions = {name: function.collect_stable_digests() for name, function in self._functions.items()}
        return {**self._values, "functions": functions}

    def find_changes(self, record: Mapping[str, Any], version: int) -> list[str]:
        """Return the name of each part that differs from `record`, a search.json of format `version`."""
        stored = dict(record)
        functions = stored.pop("functions", {})
        current = (
            {**self._settings, "data": _Format1Hasher().hash(self._data)} if version == 1 else self._values
        )
        changes = [name for name in stored | current if stored.get(name) != current.get(name)]
        return changes + [
            name
            for name, function in self._functions.items()
            if name not in changes and name in functions and not function.resume_from(functions[name])
        ]


def hash_structure(graph: Graph) -> str:
    """Return `Trial.structure`: a digest of the operation types and shapes."""
    return hash_repr([(type(node.op).__name__, node.shape) for node in graph.nodes])


def _hash_format_1_initial_model(graph: Graph) -> str:
    return hash_repr([(name, op.weights.tobytes()) for name, op in iter_matrices(graph)])


def hash_initial_model(graph: Graph) -> str:
    """Return `Trial.start`: a digest of all that a checkpoint requires of its model."""
    return hash_repr((hash_graph(graph), [name for name, _ in iter_matrices(graph)]))


def matches_initial_model(trial: Trial, graph: Graph) -> bool:
    """Return whether `graph` is the initial model that the checkpoint of `trial` requires."""
    return trial.start in (hash_initial_model(graph), _hash_format_1_initial_model(graph))


def fingerprint_model(graph: Graph, rebuilt_graph: Graph) -> list[str | None]:
    """Return `Trial.fingerprint`, from two builds of one model.

    It has the architecture's digest and then each array's, with None for an array that is drawn at random.
    """
    (architecture, arrays), (_, rebuilt_arrays) = hash_graph_parts(graph), hash_graph_parts(rebuilt_graph)
    reproduced = set(enumerate(rebuilt_arrays))
    return [architecture, *(x if (index, x) in reproduced else None for index, x in enumerate(arrays))]


def matches_model(trial: Trial, graph: Graph, rebuild_graph: Callable[[], Graph]) -> bool:
    """Return whether `graph` is the model of `trial`, apart from random initial values and layer names."""
    if trial.structure != hash_structure(graph):
        return False
    if trial.fingerprint:
        architecture, arrays = hash_graph_parts(graph)
        return all(x in (None, digest) for x, digest in zip(trial.fingerprint, [architecture, *arrays]))
    # Format 1 did not record which weights are random, so test whether they are random now.
    if not trial.start or matches_initial_model(trial, graph):
        return True
    return _hash_format_1_initial_model(rebuild_graph()) != _hash_format_1_initial_model(graph)
