"""Argument checks. Each error names the op, the argument, what was needed and what came."""

import numbers
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import jax
import jax.numpy as jnp


class _DtypeError(TypeError, ValueError):
    """JAX raises either for a wrong dtype, so callers may be catching either."""


@dataclass(frozen=True)
class Check:
    """The checks of one op."""

    op: str

    def fail(self, name: str, needed: str, got: object, hint: str = "") -> NoReturn:
        raise ValueError(f"{self.op}: `{name}` must be {needed}; got {got}.{hint and ' '}{hint}")

    def dtype(self, name: str, value: Any, needed: str, *kinds: Any) -> jax.Array:
        """The value as an array, if its dtype is of one of the `kinds`."""
        try:
            array = jnp.asarray(value)
        except (TypeError, ValueError):
            got = type(value).__name__
            raise _DtypeError(f"{self.op}: `{name}` must be an array; got {got}.") from None
        if not any(jnp.issubdtype(array.dtype, kind) for kind in kinds):
            raise _DtypeError(f"{self.op}: `{name}` must be {needed}; got {array.dtype}.")
        return array

    def floating(self, name: str, value: Any) -> jax.Array:
        return self.dtype(name, value, "floating point", jnp.floating)

    def shaped(self, name: str, value: Any, labels: str, *sizes: int | None) -> jax.Array:
        """The value as a floating-point array of these sizes, where `None` allows any."""
        return self.shape(name, self.floating(name, value), labels, *sizes)

    def optional(self, name: str, value: Any, labels: str, *sizes: int | None) -> jax.Array | None:
        return None if value is None else self.shaped(name, value, labels, *sizes)

    def shape(self, name: str, array: jax.Array, labels: str, *sizes: int | None) -> jax.Array:
        if not _fits(array.shape, sizes):
            needed = f"({labels})"
            if any(size is not None for size in sizes):
                needed += f" = ({', '.join('any' if n is None else str(n) for n in sizes)})"
            flipped = array.ndim == 2 and _fits(array.shape[::-1], sizes)
            self.fail(name, f"of shape {needed}", array.shape, "Is it transposed?" * flipped)
        return array

    def choice(self, name: str, value: Any, choices: Collection[Any]) -> None:
        if value not in tuple(choices):
            self.fail(name, f"one of {list(choices)}", repr(value))

    def functions(self, **functions: Any) -> None:
        for name, function in functions.items():
            if not callable(function):
                self.fail(name, "a function, such as `jax.nn.relu`", repr(function))

    def count(self, name: str, value: Any, least: int) -> int:
        if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < least:
            self.fail(name, f"an integer of at least {least}", repr(value))
        return int(value)


def _fits(shape: Sequence[int], sizes: Sequence[int | None]) -> bool:
    return len(shape) == len(sizes) and all(n is None or n == m for n, m in zip(sizes, shape))
