"""Which calls run as CPU kernels, and how to turn those off for a comparison."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax

from jaxops._checks import Check
from jaxops._native.target import NAMES as _NAMES
from jaxops._schedules import choice as _choice
from jaxops._schedules.choice import Path

__all__ = ["Path", "disabled", "explain", "limited_to"]


def explain(function: Callable[..., Any], *arguments: Any) -> list[Path]:
    """The path that each op takes in `function(*arguments)`, which is traced and not run.

    Pass `jax.grad` of a function to learn about its gradient too. Equal calls may be listed once.

    Examples:
        >>> from jaxops import linalg
        >>> with disabled():
        ...     print(*explain(linalg.lu, jnp.eye(3)))
        lu: plain JAX, because kernels are turned off
    """
    record = _choice.Record()
    with _choice.recording(record):
        jax.eval_shape(lambda *arguments: function(*arguments), *arguments)
    return record.paths


def disabled() -> AbstractContextManager[None]:
    """A context in which this thread's calls use no kernel. A jitted function is traced again."""
    return _choice.vector_unit(_choice.OFF)


def limited_to(unit: str) -> AbstractContextManager[None]:
    """A context in which kernels use only this vector unit, as on an older processor.

    Args:
        unit: `"avx512"`, `"avx2"`, `"sse"` or `"neon"`. If the processor lacks it, none is used.
    """
    Check("limited_to").choice("unit", unit, _NAMES)
    return _choice.vector_unit(unit)
