"""The evaluator, joined to the lowerings of the nodes that hold graphs."""

from collections.abc import Callable
from typing import Any

from jaxops.graph.ir._nodes import Node, Role
from jaxops.graph.ir._values import Scope
from jaxops.graph.run._branches import run_branch
from jaxops.graph.run._evaluate import Evaluator
from jaxops.graph.run._fused import run_fused
from jaxops.graph.run._loops import run_loop

_LOWERINGS: dict[Role | None, Callable[[Evaluator, Node, Scope], list[Any]]] = {
    Role.BRANCH: run_branch,
    Role.FUSED: run_fused,
    Role.LOOP: run_loop,
}


class StructuredEvaluator(Evaluator):
    def run_subgraphs(self, node: Node, scope: Scope) -> list[Any]:
        return _LOWERINGS[node.role](self, node, scope)
