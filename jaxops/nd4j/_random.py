"""The one stream of random numbers that ND4J's initialisers and random ops draw from."""

import secrets

import jax
import numpy as np


class Random:
    """What `Nd4j.getRandom()` returns. It starts from a seed that differs between runs."""

    def __init__(self) -> None:
        self.setSeed(secrets.randbits(63))

    def setSeed(self, seed: int) -> None:
        self._seed, self._generator = seed, np.random.default_rng(seed % 2**64)

    def getSeed(self) -> int:
        return self._seed

    def _key(self) -> jax.Array:
        return jax.random.key(self._generator.integers(2**31))


RANDOM = Random()
