"""An evaluator for finding shapes, which ends soon even if the model would run for ever."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self

from jaxops.graph.ir._errors import ModelError
from jaxops.graph.ir._limits import Limits
from jaxops.graph.ir._nodes import Graph, Node, Role, walk
from jaxops.graph.ir._values import Scope, Tensor
from jaxops.graph.run._structured import StructuredEvaluator

# A loop's body is traced a few times over, and a short loop may have to be unrolled.
_VISITS_PER_NODE, _SPARE_VISITS = 32, 4096


@dataclass(frozen=True)
class ShapeFinder(StructuredEvaluator):
    """For use under `jax.eval_shape`. It traces a loop of constants, where others run it.

    Attributes:
        visits: An item for each node that may still be evaluated. Copies share it.
    """

    visits: Iterator[int] = field(kw_only=True)

    @classmethod
    def of(cls, graph: Graph, limits: Limits, max_steps: int | None, key: Tensor | None) -> Self:
        count = _VISITS_PER_NODE * sum(1 for _ in walk(graph.nodes)) + _SPARE_VISITS
        return cls(limits, max_steps, key, visits=iter(range(count)))

    def _results(self, node: Node, scope: Scope) -> list[Any]:
        if next(self.visits, None) is None:
            raise ModelError("its shape could be found only by running the model")
        if node.role is Role.LOOP:
            return self.run_subgraphs(node, scope)
        return super()._results(node, scope)
