"""What the classes that stand for one kernel have in common."""

from collections.abc import Sequence
from typing import Any

from jaxops.formats.samediff._graph import Operation
from jaxops.nd4j._errors import IllegalArgumentException, NoCounterpart
from jaxops.nd4j._java import present, take
from jaxops.nd4j.ops._custom_op import DynamicCustomOp
from jaxops.nd4j.samediff._store import GraphStore


class NamedOp(DynamicCustomOp):
    """An op whose constructor takes a `SameDiff` first in graph mode, and nothing at all to be
    filled in by an importer or a loader."""

    def _start(self, graph: Any, inputs: Sequence[Any], outputs: Any = None) -> None:
        """Becomes an op on those of `inputs` that are not `None`."""
        if graph is None:
            DynamicCustomOp.__init__(self, present(inputs), outputs)
        else:
            DynamicCustomOp.__init__(self, graph, present(inputs))

    def _unpack(self, arguments: Sequence[Any], names: str, **defaults: Any) -> list[Any]:
        """The `SameDiff` or `None`, and then a value for each of `names`."""
        rest, wanted = list(arguments), names.split()
        graph = take(rest, GraphStore)
        if arguments and not len(wanted) - len(defaults) <= len(rest) <= len(wanted):
            raise IllegalArgumentException(
                f"{type(self).__name__} takes ([sameDiff,] {', '.join(wanted)}); got {len(rest)} "
                "arguments after any SameDiff."
            )
        return [graph, *rest, *(defaults.get(name) for name in wanted[len(rest) :])]

    def initFromOnnx(
        self, node: Any, sameDiff: Any = None, attributes: Any = None, graph: Any = None
    ) -> None:
        """Raises `NoOpNameFoundException`, unless the class says how it is imported."""
        raise NoCounterpart(f"ONNX has no op that {type(self).__name__} can be imported from.")

    def _restore(self, operation: Operation) -> None:
        super()._restore(operation)
        if self._config_field and not self._kernel().missing(operation, len(operation.inputs)):  # pyright: ignore
            setattr(self, self._config_field, self._config_from_arguments(operation))

    def _config_from_arguments(self, operation: Operation) -> Any:
        raise NotImplementedError
