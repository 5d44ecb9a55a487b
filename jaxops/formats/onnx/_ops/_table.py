"""What the op tables are made of."""

from collections.abc import Mapping
from typing import TypeVar

from jaxops.graph._ir import Op

# A row is one op for every opset, or else maps the first opset of each meaning to its op.
# One function often serves both an old attribute and the input that replaced it.
Table = Mapping[str, Op | Mapping[int, Op]]

_Choice = TypeVar("_Choice")


def choose(attribute: str, value: str, choices: Mapping[str, _Choice]) -> _Choice:
    """What the text of an attribute stands for."""
    if value not in choices:
        raise ValueError(f"{attribute} must be one of {list(choices)}, not {value!r}")
    return choices[value]
