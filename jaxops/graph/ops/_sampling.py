"""Reading an image between its pixels, at positions that may be traced."""

from collections.abc import Callable, Sequence
from functools import partial, reduce

import jax.numpy as jnp
import numpy as np

from jaxops.graph.ir._values import Tensor

Taps = list[tuple[Tensor, Tensor]]  # along one axis: whole positions, each with its weight


def linear_taps(at: Tensor) -> Taps:
    low = jnp.floor(at)
    return [(low, 1 - (at - low)), (low + 1, at - low)]


def cubic_taps(at: Tensor, a: float = -0.75) -> Taps:
    low = jnp.floor(at)
    t = at - low
    near = [((a + 2) * d - (a + 3)) * d * d + 1 for d in (t, 1 - t)]
    far = [a * (d - 1) * (d - 2) ** 2 for d in (1 + t, 2 - t)]
    return [(low - 1, far[0]), (low, near[0]), (low + 1, near[1]), (low + 2, far[1])]


def interpolate(read: Callable[..., Tensor], taps: Sequence[Taps]) -> Tensor:
    """The weighted sum of `read(*indices)`, which takes an array of indices for each axis."""
    if not taps:
        return read()
    terms = (interpolate(partial(read, at.astype(np.int32)), taps[1:]) * w for at, w in taps[0])
    return reduce(jnp.add, terms)
