"""Choosing among boxes that overlap."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial

from jaxops.graph.ir._values import Tensor


def _overlap(low: Tensor, high: Tensor, index: Tensor) -> Tensor:
    areas = jnp.prod(high - low, axis=1)
    sides = jnp.minimum(high, high[index]) - jnp.maximum(low, low[index])
    common = jnp.prod(jnp.maximum(sides, 0), axis=1)
    return jnp.where(common > 0, common / (areas + areas[index] - common), 0)


def intersection_over_union(boxes: Tensor) -> Partial:
    """A function from an index to that box's overlap with all `boxes`.

    A row of `boxes` is two opposite corners. A box without area overlaps nothing.
    """
    first, second = boxes[:, :2], boxes[:, 2:]
    return Partial(_overlap, jnp.minimum(first, second), jnp.maximum(first, second))


# Its callers cannot be compiled, and without `jit` each call would compile the loop afresh.
@partial(jax.jit, static_argnames="limit")
def non_max_suppression(
    overlap: Partial,
    scores: Tensor,
    limit: int,
    overlap_threshold: Tensor | float,
    score_threshold: Tensor | float = -jnp.inf,
    sigma: Tensor | float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Takes the best box above `score_threshold`, drops those it overlaps too much, and repeats.

    Args:
        overlap: Such as `intersection_over_union(boxes)`.
        sigma: If positive, an overlap `o` drops nothing but scales a score by `exp(-o² / 2σ)`.

    Returns:
        The chosen indices and their scores, both zero-padded to `min(limit, len(scores))`, and
        how many were chosen.
    """
    overlap, scores = lax.stop_gradient((overlap, jnp.asarray(scores)))
    limit = max(min(limit, len(scores)), 0)
    start = jnp.zeros(limit, jnp.int32), jnp.zeros(limit, scores.dtype), jnp.int32(0)
    if limit == 0:
        return start
    decay = jnp.where(sigma > 0, -0.5 / jnp.where(sigma > 0, sigma, 1), 0)

    def unfinished(state: tuple[jax.Array, ...]) -> Tensor:
        return (state[2] < limit) & jnp.any(state[3] > score_threshold)

    def choose(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        indices, kept, count, left = state
        best = jnp.argmax(jnp.where(left > score_threshold, left, -jnp.inf)).astype(jnp.int32)
        overlaps = overlap(best)
        scaled = (left * jnp.exp(decay * overlaps * overlaps)).astype(left.dtype)
        dropped = (left <= score_threshold) | (overlaps > overlap_threshold) & (sigma <= 0)
        rest = jnp.where(dropped, -jnp.inf, scaled).at[best].set(-jnp.inf)
        return indices.at[count].set(best), kept.at[count].set(left[best]), count + 1, rest

    indices, kept, count, _ = lax.while_loop(unfinished, choose, (*start, scores))
    return indices, kept, count
