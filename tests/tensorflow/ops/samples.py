"""Small, seeded arrays for tables of cases."""

import numpy as np


def normal(*shape, seed=0):
    rng = np.random.default_rng([seed, *shape])
    return np.asarray(rng.standard_normal(shape), np.float32)


def uniform(*shape, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).uniform(0.05, 0.95, shape), np.float32)


def floats(*values):
    return np.asarray(values, np.float32)


def ints(*values, dtype=np.int32):
    return np.asarray(values, dtype)


def complexes(*shape):
    return normal(*shape) + 1j * normal(*shape, seed=1)
