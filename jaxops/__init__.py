"""Fast differentiable ops and loops for JAX, and TensorFlow, ONNX and SameDiff models in JAX."""

from jaxops import control, conv, init, linalg, rnn
from jaxops.formats._load import load
from jaxops.graph._errors import DynamicShapeError, ModelError, UnsupportedOpError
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
