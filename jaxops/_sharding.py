"""Lets code that knows nothing of sharding run where JAX tracks it in an array's type."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jaxops._tracing import Partition

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array)


def varying_like(tree: Any, *others: Any) -> Any:
    """Inside `shard_map`, the arrays typed as varying across devices wherever any of these do.

    A loop's first state needs that, or its type would change at the first step.
    """
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return tree
    arrays = filter(_is_array, jax.tree.leaves((tree, others)))
    true = functools.reduce(
        jnp.logical_and, (jnp.ones_like(a, bool, shape=()) for a in arrays), True
    )
    return jax.tree.map(lambda leaf: jnp.where(true, leaf, leaf), tree)


def on_any_mesh(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """The function, with the compiler left to place its intermediates on an explicit mesh.

    A result's axis is sharded like an argument's axis of the same size.
    """

    @functools.wraps(function)
    def placed(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        types = [jax.typeof(leaf) for leaf in jax.tree.leaves((args, kwargs)) if _is_array(leaf)]
        sharded = [aval for aval in types if any(aval.sharding.spec)]
        if not sharded:
            return function(*args, **kwargs)
        parts = Partition((args, kwargs), _is_array)
        arrays, others = parts.split((args, kwargs))

        def run(arrays: list[jax.Array]) -> Any:
            positional, named = parts.join(arrays, others)
            return cast(Any, function)(*positional, **named)

        with jax.sharding.use_abstract_mesh(sharded[0].sharding.mesh):
            shapes = jax.eval_shape(
                jax.sharding.auto_axes(run, out_sharding=PartitionSpec()), arrays
            )
            specs = jax.tree.map(functools.partial(_like, sharded[0]), shapes)
            return cast(_Result, jax.sharding.auto_axes(run, out_sharding=specs)(arrays))

    return placed


def _like(argument: Any, result: Any) -> PartitionSpec:
    spec: list[Any] = [None] * result.ndim
    for axis, (size, names) in enumerate(zip(argument.shape, argument.sharding.spec)):
        # A result of another rank has lost or gained axes, and its batch is then likeliest first.
        same = [axis] * (result.ndim == argument.ndim)
        fitting = [
            k for k in (*same, *range(result.ndim)) if result.shape[k] == size and spec[k] is None
        ]
        if names and fitting:
            spec[fitting[0]] = names
    return PartitionSpec(*spec)
