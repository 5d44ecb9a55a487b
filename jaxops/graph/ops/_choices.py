"""Attributes that name one of a few alternatives."""

from collections.abc import Mapping
from typing import TypeVar

_Choice = TypeVar("_Choice")


def choose(attribute: str, value: str, choices: Mapping[str, _Choice]) -> _Choice:
    """What `value` stands for. One that is not handled is an error."""
    if value not in choices:
        raise ValueError(f"{attribute} must be one of {list(choices)}, not {value!r}")
    return choices[value]
