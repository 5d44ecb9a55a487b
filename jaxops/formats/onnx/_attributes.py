"""A node's attributes as the keywords of its op."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from onnx import AttributeProto, TensorProto, helper, numpy_helper


def decode_attribute(
    attribute: AttributeProto, read: Callable[[TensorProto], np.ndarray] = numpy_helper.to_array
) -> Any:
    """Numbers, text, arrays and lists of them as Python has them. The rest stay messages."""

    def plain(value: Any) -> Any:
        if isinstance(value, bytes):
            return value.decode(errors="replace")
        return read(value) if isinstance(value, TensorProto) else value

    value = helper.get_attribute_value(attribute)
    return [plain(item) for item in value] if isinstance(value, list) else plain(value)


def without_legacy(op_type: str, opset: int, attrs: Mapping[str, Any]) -> dict[str, Any]:
    """Drops the attributes of old opsets, where they ask for what later opsets always do."""
    attrs = dict(attrs)
    if opset < 9 and attrs.get("spatial") == 1:
        del attrs["spatial"]
    if opset < 7:
        # With `broadcast` but no `axis`, trailing axes line up as in NumPy.
        for name in ("consumed_inputs", "output_sequence", "broadcast"):
            attrs.pop(name, None)
        if op_type in ("BatchNormalization", "Dropout") and not attrs.pop("is_test", 0):
            raise ValueError(f"training mode at opset {opset} is not implemented")
    return attrs
