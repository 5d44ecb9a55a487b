"""The spellings of a tensor's name."""

from collections.abc import Container, Mapping
from typing import TypeVar

from jaxops.graph.ir._errors import unknown_name
from jaxops.graph.ir._nodes import Ref

Value = TypeVar("Value")


def spelling(name: str, names: Container[str]) -> str | None:
    """How `names` spells `name`, given that `x` and `x:0` are the same tensor."""
    spellings = (name, f"{name}:0", str(name).removesuffix(":0"))
    return next((candidate for candidate in spellings if candidate in names), None)


def find(name: str, names: Mapping[str, Ref], kind: str = "tensor") -> Ref:
    """The tensor that a caller means by `name`."""
    if (listed := spelling(name, names)) is not None:
        return names[listed]
    stem, _, output = str(name).rpartition(":")
    if output.isdecimal() and (listed := spelling(stem, names)) is not None:
        return Ref(names[listed].node, int(output))
    raise unknown_name(kind, name, names)


class Tensors(dict[str, Value]):
    """A dict of tensors' specs, in which `x` also finds `x:0` and the other way round."""

    def __missing__(self, name: str) -> Value:
        if (listed := spelling(name, self.keys())) is None:
            raise KeyError(name)
        return self[listed]

    def __contains__(self, name: object) -> bool:
        return spelling(str(name), self.keys()) is not None
