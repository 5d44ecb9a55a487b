"""Pooling in other dtypes, and at sizes that are not known when it is exported."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

from jaxops import conv
from tests.numerics import assert_close, normal


def with_gradient(pool):
    def both(x):
        result, pull_back = jax.vjp(pool, x)
        return result, pull_back(jnp.ones_like(result))[0]

    return jax.jit(both)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_half_precision_max_pool_is_the_float32_program_with_casts(dtype):
    both, x = with_gradient(partial(conv.max_pool2d, window=16)), normal(0, 1, 32, 32, 2)
    lines = [len(both.lower(given).as_text().splitlines()) for given in (x.astype(dtype), x)]
    assert lines[0] <= lines[1] + 8
    results = both(x.astype(dtype))
    assert [result.dtype for result in results] == [dtype, dtype]
    assert_close(results, both(x.astype(dtype).astype(float)), 0)


def test_a_tie_in_a_dilated_window_goes_to_the_first_in_row_major_order():
    x = jnp.zeros((3, 3)).at[0, 2].set(1).at[2, 0].set(1)[None, ..., None]
    gradient = with_gradient(partial(conv.max_pool2d, window=2, dilation=2))(x)[1]
    assert np.argwhere(gradient[0, ..., 0]).tolist() == [[0, 2]]


POOLS = {
    "max": partial(conv.max_pool2d, window=2),
    "max, same": partial(conv.max_pool2d, window=3, strides=2, padding="SAME"),
    "max, dilated": partial(conv.max_pool2d, window=2, dilation=2, padding="SAME"),
    "max, bfloat16": lambda x: conv.max_pool2d(x.astype(jnp.bfloat16), 2).astype(float),
    "average": partial(conv.avg_pool2d, window=2),
    "average, same": partial(conv.avg_pool2d, window=3, strides=2, padding="SAME"),
}


@pytest.mark.parametrize("name", POOLS)
def test_pooling_exports_with_symbolic_batch_and_image_sizes(name):
    both = with_gradient(POOLS[name])
    shape = export.symbolic_shape("b, h, w, 2", constraints=["h >= 4", "w >= 4"])
    exported = export.export(both)(jax.ShapeDtypeStruct(shape, jnp.float32))
    for x in normal(0, 1, 4, 7, 2), normal(1, 3, 5, 6, 2):
        assert_close(exported.call(x), both(x))
