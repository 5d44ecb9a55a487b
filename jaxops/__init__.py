"""Fast differentiable ops and loops for JAX, and TensorFlow, ONNX and SameDiff models in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxops import control, conv, init, linalg, rnn
from jaxops.graph._errors import DynamicShapeError, ModelError, UnsupportedOpError

if TYPE_CHECKING:
    from jaxops.formats._load import load
    from jaxops.graph._ir import TensorSpec
    from jaxops.graph._limits import Limits
    from jaxops.graph._model import Model

__all__ = [
    "DynamicShapeError",
    "Limits",
    "Model",
    "ModelError",
    "TensorSpec",
    "UnsupportedOpError",
    "control",
    "conv",
    "init",
    "linalg",
    "load",
    "rnn",
]

# The compiler is imported on first use, so that a program that needs only the ops starts sooner.
_DEFERRED = {
    "load": "formats._load",
    "Limits": "graph._limits",
    "Model": "graph._model",
    "TensorSpec": "graph._ir",
}


def __getattr__(name: str) -> Any:
    if name not in _DEFERRED:
        raise AttributeError(f"module 'jaxops' has no attribute {name!r}")
    return getattr(importlib.import_module(f"jaxops.{_DEFERRED[name]}"), name)


def __dir__() -> list[str]:
    return __all__
