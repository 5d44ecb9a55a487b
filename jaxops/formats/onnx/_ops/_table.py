"""What the op tables share."""

from collections.abc import Mapping, Sequence

import numpy as np

from jaxops.graph.ir._limits import check_bytes
from jaxops.graph.ir._nodes import Op
from jaxops.graph.ir._values import active_limits

# A row is one op for every opset, or else maps the first opset of each meaning to its op.
# One function often serves both an old attribute and the input that replaced it.
Table = Mapping[str, Op | Mapping[int, Op]]


def check_result(shape: Sequence[int]) -> None:
    """Raises before a tensor is made whose shape, set by attributes, is past the limit."""
    check_bytes(active_limits.get(), shape, np.float32, "the result")
