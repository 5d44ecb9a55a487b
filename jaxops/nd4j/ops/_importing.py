"""What `initFromTensorFlow` and `initFromOnnx` read from a node and from its graph."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxops.graph.ir._limits import Limits
from jaxops.nd4j._java import Bean


@dataclass
class PropertyMapping(Bean):
    """Where a property comes from: an attribute, or a size of one of the node's inputs."""

    propertyNames: list[str]
    tfAttrName: str | None = None
    onnxAttrName: str | None = None
    tfInputPosition: int | None = None
    shapePosition: int | None = None


@dataclass(frozen=True)
class AttributeAdapter:
    """Converts an attribute to a property's value, given the op's configuration so far."""

    convert: Callable[[Any, Any], Any]

    def mapAttributeFor(self, value: Any, field: str, op: Any) -> None:
        op.setValueFor(field, self.convert(value, op._holder_of(field)))


def tensorflow_attributes(node: Any, given: Mapping[str, Any] | None) -> dict[str, Any]:
    from jaxops.formats.tensorflow._attributes import decode_attribute  # needs an extra

    return _decoded({**getattr(node, "attr", {}), **(given or {})}, decode_attribute)


def onnx_attributes(node: Any, given: Mapping[str, Any] | None) -> dict[str, Any]:
    from jaxops.formats.onnx._attributes import decode_attribute  # needs an extra

    own = {attribute.name: attribute for attribute in getattr(node, "attribute", ())}
    return _decoded({**own, **(given or {})}, decode_attribute)


def _decoded(attributes: Mapping[str, Any], decode: Callable[[Any], Any]) -> dict[str, Any]:
    return {
        name: decode(value) if hasattr(value, "ListFields") else value
        for name, value in attributes.items()
        if not name.startswith("_")
    }


def stored_input(node: Any, position: int, sameDiff: Any, graph: Any) -> np.ndarray | None:
    """A node's input, if the SameDiff, the `GraphDef` or the `GraphProto` stores its value."""
    if position >= len(getattr(node, "input", ())):
        return None
    name = node.input[position].removesuffix(":0")
    variable = sameDiff and sameDiff.getVariable(name)
    if variable is not None and variable._value is not None:
        return np.asarray(variable._value)
    for tensor in getattr(graph, "initializer", ()):
        if tensor.name == name and not tensor.external_data:
            from onnx import numpy_helper

            return numpy_helper.to_array(tensor)
    for other in getattr(graph, "node", ()):
        if other.name == name and getattr(other, "op", None) == "Const":
            from jaxops.formats.tensorflow._attributes import decode_tensor

            return decode_tensor(other.attr["value"].tensor, Limits())
    return None
