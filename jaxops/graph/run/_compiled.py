"""Runs a function under `jit` where its shapes allow that, and else op by op."""

import enum
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import numpy as np

from jaxops.graph.ir._errors import DynamicShapeError
from jaxops.graph.ir._values import is_numeric, is_traced

SETTING_SIZE = 16  # an input no larger than this may be a flag, a shape or a list of scales

Settings = tuple[tuple[Hashable, tuple[int, ...]], ...]


class _Strategy(enum.IntEnum):
    """In the order in which they are tried."""

    TRACE_ALL = enum.auto()
    FIX_SETTINGS = enum.auto()
    NO_JIT = enum.auto()


class Compiled:
    """`function(feeds, *rest)`, compiled once for each set of the feeds' shapes.

    Args:
        fix_settings: Whether to compile for each value of the small integer feeds, if a shape
            turns out to depend on values.
    """

    def __init__(self, function: Callable[..., Any], *, fix_settings: bool = True) -> None:
        self._function, self._fix_settings = function, fix_settings
        self._jitted = jax.jit(self._with_settings, static_argnums=0)
        self._strategies: dict[tuple[Any, ...], _Strategy] = {}

    def __call__(self, feeds: dict[Any, Any], *rest: Any) -> Any:
        shapes = tuple((key, getattr(value, "shape", None)) for key, value in feeds.items())
        strategy = self._strategies.get(shapes)
        if strategy is None:
            numeric = all(map(is_numeric, jax.tree.leaves(feeds)))
            strategy = _Strategy.TRACE_ALL if numeric else _Strategy.NO_JIT
            self._strategies[shapes] = strategy
        while strategy is not _Strategy.NO_JIT:
            fixing = strategy is _Strategy.FIX_SETTINGS and self._fix_settings
            settings = _settings(feeds) if fixing else ()
            try:
                if settings or strategy is _Strategy.TRACE_ALL:
                    return self._jitted(settings, feeds, *rest)
            except DynamicShapeError:
                pass
            strategy = self._strategies[shapes] = _Strategy(strategy + 1)
        return self._function(feeds, *rest)

    def _with_settings(self, settings: Settings, feeds: dict[Any, Any], *rest: Any) -> Any:
        fixed = {k: np.array(v, feeds[k].dtype).reshape(feeds[k].shape) for k, v in settings}
        return self._function(feeds | fixed, *rest)


def _settings(feeds: Mapping[Any, Any]) -> Settings:
    """The values of the small integer feeds, in a form that `jit` can cache by."""
    return tuple(
        (key, tuple(np.ravel(value).tolist()))
        for key, value in feeds.items()
        if isinstance(value, (np.ndarray, jax.Array))
        and not is_traced(value)
        and value.dtype.kind in "biu"
        and value.size <= SETTING_SIZE
    )
