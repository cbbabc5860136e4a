"""Validation of user-supplied numbers and names, with uniform error messages."""

import difflib
import math
import numbers
from collections.abc import Iterable
from typing import Any

from gatefit.errors import GatefitError

_MAX_LISTED_NAMES = 20


def _validate_range(value: Any, name: str, minimum: float, maximum: float, number_type: type) -> None:
    is_number = isinstance(value, number_type) and not isinstance(value, bool)
    if not (is_number and minimum <= value <= maximum and abs(value) < math.inf):
        range_text = f"from {minimum:,} to {maximum:,}" if maximum < math.inf else f"of at least {minimum:,}"
        noun = "whole number" if number_type is numbers.Integral else "number"
        raise GatefitError(f"{name} must be a {noun} {range_text}, not {value!r}.")


def validate_integer(value: Any, name: str, minimum: int = 1, maximum: float = math.inf) -> int:
    """Return `value` as an int. Raise a GatefitError for `name` unless it is an integer within the bounds."""
    _validate_range(value, name, minimum, maximum, numbers.Integral)
    return int(value)


def validate_number(value: Any, name: str, minimum: float = 0, maximum: float = math.inf) -> float:
    """Return `value` as a float. Raise a GatefitError for `name` unless it is finite and within the
    bounds.
    """
    _validate_range(value, name, minimum, maximum, numbers.Real)
    return float(value)


def suggest_name(name: object, known_names: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of `known_names`, or lists them if none is close."""
    names = list(known_names)
    names_by_lowercase = {known_name.lower(): known_name for known_name in names}
    if matches := difflib.get_close_matches(str(name).lower(), names_by_lowercase, 1):
        return f"Did you mean {names_by_lowercase[matches[0]]!r}?"
    name_list = ", ".join(names[:_MAX_LISTED_NAMES]) + " and more" * (len(names) > _MAX_LISTED_NAMES)
    return f"Choose from {name_list}." if names else "There is none to choose from."
