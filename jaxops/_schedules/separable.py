"""Brings a depthwise or separable convolution into the form that its kernel takes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._native.target import Target, Unsupported
from jaxops._schedules.window import Window

_WIDEST = 128  # taps in a row, which are unrolled


@dataclass(frozen=True)
class Activation:
    """Two are equal if they compute the same."""

    formula: Any
    function: Callable[[jax.Array], jax.Array] = field(compare=False)


def formula_of(function: Callable[[jax.Array], jax.Array]) -> Activation | None:
    """The activation, if a kernel can apply it."""
    from jaxops._native import inline

    try:
        formula = inline.formula(function, 1)
        result = jax.eval_shape(lambda x: function(x), jax.ShapeDtypeStruct((), jnp.float32))
    except (Unsupported, TypeError, ValueError, IndexError):  # it needs whole arrays
        return None
    return Activation(formula, function) if getattr(result, "dtype", None) == "float32" else None


def by_kernel(
    target: Target,
    twin: Callable[..., jax.Array],
    window: Window,
    activation: Activation | None,
    x: jax.Array,
    kernel: jax.Array,
    pointwise: jax.Array | None,
    bias: jax.Array | None,
) -> jax.Array:
    """`twin(x, kernel, pointwise, bias, window=, groups=)` does the same in plain JAX."""
    # The code generator takes a while to import, and a program on a GPU never needs it.
    from jaxops._native.call import call
    from jaxops._native.depthwise import Axis
    from jaxops._native.separable import Separable

    if len(window.size) > 2:
        raise Unsupported("the convolution is in three dimensions")
    if max(window.size[-1:] + window.strides[-1:]) > _WIDEST:
        raise Unsupported(f"the window or the stride is over {_WIDEST} wide")
    dtype, channels = x.dtype, kernel.shape[-1]
    x = jnp.moveaxis(x, window.channel_axis, -1).astype(
        "bfloat16" if dtype == "bfloat16" else "float32"
    )
    if channels > x.shape[-1]:
        x = jnp.repeat(x, channels // x.shape[-1], axis=-1)
    shape, outputs = x.shape[1:], window.output_size(x.shape[1:-1])
    befores = [before for before, _ in window.padding]
    *_, down, across = (
        Axis(1, 1, 1, 0, 1),
        *map(Axis, window.size, window.strides, window.dilation, befores, outputs),
    )
    weights = [
        w.astype(jnp.float32)
        for w in (kernel.reshape(-1, channels), pointwise, bias)
        if w is not None
    ]
    work = Separable(
        (down, across), pointwise is not None, bias is not None, activation and activation.formula
    )

    def flat_twin(x: jax.Array, taps: jax.Array, *others: jax.Array) -> list[jax.Array]:
        y = twin(
            x.reshape(-1, *shape).astype(jnp.float32),
            taps.reshape(*window.size, 1, channels),
            others[0] if work.pointwise else None,
            others[-1] if work.bias else None,
            window=window._replace(channels_first=False),
            groups=channels,
        )
        return [y.reshape(len(x), down.outputs, across.outputs, -1).astype(x.dtype)]

    (y,) = call(work, target, flat_twin, x.reshape(len(x), -1, *shape[-2:]), *weights)
    return jnp.moveaxis(y.reshape(len(x), *outputs, -1), -1, window.channel_axis).astype(dtype)
