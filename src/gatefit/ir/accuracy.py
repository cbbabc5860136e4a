"""The measured accuracy of a design, as it appears in the report."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Accuracy:
    """The error of a design against its source model.

    `rms` and `max` are None if they were not measured. `exact` applies to the inputs that the user specified.
    `stress_rms` is the error on stress events. docs/firmware.md lists the keys of `outputs` and `budgets`.
    """

    rms: float | None
    max: float | None
    tolerance: float
    exact: bool
    events: int
    checked_against: str
    notes: list[str]
    histogram: dict[str, Any] | None = None
    stress_rms: float | None = None
    outputs: list[dict[str, Any]] = field(default_factory=list)
    budgets: list[dict[str, Any]] = field(default_factory=list)
