"""ND4J's exceptions. Each is also the exception that Python would raise."""

from collections.abc import Iterator
from contextlib import contextmanager

from jaxops.graph.ir._errors import ModelError


class IllegalArgumentException(ValueError):
    """An argument has a value that the method cannot take."""


class IllegalStateException(RuntimeError):
    """An op or a graph is not in a state that allows the call."""


class ND4JIllegalStateException(IllegalStateException):
    """An op lacks inputs, outputs or arguments, or they do not fit it."""


class NoOpNameFoundException(ND4JIllegalStateException, LookupError):
    """An op has no kernel, or no name in TensorFlow or ONNX."""


class UnsupportedOperationException(NotImplementedError):
    """The method does not apply to this op or variable."""


class NullPointerException(IllegalArgumentException, TypeError):
    """`None` was given where a value is required."""


class Rejected(ND4JIllegalStateException, IllegalArgumentException):
    """Bad input for which ND4J throws one or the other, depending on the route that it took."""


class GraphError(Rejected, ModelError):
    """What the compiler found wrong with a graph, or with the arrays fed to it."""


class NoCounterpart(NoOpNameFoundException, UnsupportedOperationException):
    """An import from a format that lacks the op."""


@contextmanager
def blaming(op_name: str) -> Iterator[None]:
    """Reports what a kernel finds wrong with its inputs as ND4J's exception, naming the op."""
    try:
        yield
    except (ValueError, TypeError, IndexError) as error:
        raise Rejected(f"Op {op_name!r}: {str(error).rstrip('.')}.") from error
