"""Ops that compute nothing: identities, and checks that raise on known values."""

from typing import Any

import numpy as np
from jax import lax

from jaxops.formats.tensorflow._ops._attributes import INT32, PartialShape
from jaxops.graph.ir._nodes import IDENTITY, Op, Role
from jaxops.graph.ir._values import Tensor, is_static, known
from jaxops.graph.ops._tables import Row


def _describe(value: Tensor, count: int) -> str:
    values = known(value)
    if values is None:
        return "(traced)"
    shown = values.ravel()[: count if count >= 0 else None].tolist()
    shown = [item.decode(errors="replace") if isinstance(item, bytes) else item for item in shown]
    return repr(shown[0] if values.ndim == 0 and shown else shown)


def _assert(condition: Tensor, *data: Tensor, summarize: int = 3) -> tuple[()]:
    holds = known(condition)
    if holds is not None and not holds.all():
        raise ValueError("assertion failed: " + " ".join(_describe(x, summarize) for x in data))
    return ()


def _check_numerics(x: Tensor, *, message: str) -> Tensor:
    values = known(x)
    if values is not None and not np.isfinite(values).all():
        raise ValueError(
            f"the tensor has {'NaN' if np.isnan(values).any() else 'inf'}: {message!r}"
        )
    return x


def _ensure_shape(x: Tensor, *, shape: PartialShape) -> Tensor:
    if shape is not None and (
        len(shape) != x.ndim or any(want not in (None, got) for want, got in zip(shape, x.shape))
    ):
        raise ValueError(f"the shape must be {shape}, but it is {x.shape}")
    return x


def _print(x: Tensor, *data: Any, message: str = "", first_n: int = -1, summarize: int = 3) -> Any:
    """A pure function prints nothing."""
    return x


def _device_index(*, device_names: tuple[str, ...]) -> np.ndarray:
    """Picks the CPU's branch, which is made of ordinary ops, or else the default one."""
    return np.asarray((*device_names, "CPU").index("CPU"), INT32)


OPS = {
    **dict.fromkeys(("DeepCopy", "GuaranteeConst", "Snapshot"), Row(IDENTITY)),
    "Assert": Op(_assert, role=Role.CHECK),
    "CheckNumerics": Op(_check_numerics, role=Role.CHECK),
    "CheckNumericsV2": Op(_check_numerics, role=Role.CHECK),
    "DeviceIndex": Op(_device_index),
    "EnsureShape": Op(_ensure_shape),
    # TensorFlow marks where it lacks a derivative. JAX does not lack it.
    "PreventGradient": Op(lambda x, *, message="": x),
    "Print": Op(_print),
    "PrintV2": Op(lambda text, *, output_stream="stderr", end="\n": ()),
    "StopGradient": Op(lambda x: x if is_static(x) else lax.stop_gradient(x)),
}
