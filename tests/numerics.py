"""Comparisons that the tests share."""

import jax
import jax.numpy as jnp
import numpy as np


def normal(seed, *shape, scale=1.0):
    """Seeded values in JAX's current default float dtype."""
    return jnp.asarray(scale * np.random.default_rng(seed).standard_normal(shape))


def assert_close(actual, expected, tolerance=1e-4):
    """Compares two pytrees leaf by leaf, relative to each leaf's largest magnitude."""
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        got, wanted = np.asarray(got, np.float64), np.asarray(wanted, np.float64)
        assert got.shape == wanted.shape
        scale = max(1.0, np.abs(wanted).max(initial=0))
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * scale, equal_nan=False)


def score(result):
    """A scalar that weighs every floating element differently, so no gradient cancels."""
    leaves = [x for x in jax.tree.leaves(result) if jnp.issubdtype(x.dtype, jnp.floating)]
    return sum(
        jnp.sum(jnp.sin(x.ravel() + (jnp.arange(x.size) % 7).astype(x.dtype))) for x in leaves
    )


def with_gradient(function, *arguments):
    """The result, and the gradient of its score in every argument."""

    def scored(arguments):
        result = function(*arguments)
        return score(result), result

    return jax.jit(jax.grad(scored, has_aux=True))(arguments)[::-1]


def assert_same_function(actual, expected, *arguments, tolerance=1e-4):
    assert_close(with_gradient(actual, *arguments), with_gradient(expected, *arguments), tolerance)


def temporary_bytes(function, *arguments):
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes
