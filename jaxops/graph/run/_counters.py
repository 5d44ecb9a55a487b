"""The part of a loop that is known while tracing: its counters, and so its number of steps."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._tracing import outside_the_trace
from jaxops.graph.ir._lists import all_static
from jaxops.graph.ir._nodes import Graph, Node, Ref, Role
from jaxops.graph.ir._order import ancestors, reachable
from jaxops.graph.ir._values import Scope, Tensor, is_static
from jaxops.graph.run._evaluate import Evaluator

# Counters are tabulated up to here. A longer loop is treated as unbounded, which is only slower.
_LONGEST_SCAN = 2**20


class CounterTable(NamedTuple):
    """What a loop's counters will do.

    Attributes:
        bound: The most steps that the loop can take, if the counters tell.
        exact: Whether it takes exactly that many.
        values: The value of each counter and watched index, with one row for each step.
    """

    bound: int | None
    exact: bool
    values: dict[Ref, np.ndarray]


class Counters:
    """Finds the carried integers that follow from static values alone, and runs them ahead.

    Args:
        scope: The values that do not change from step to step. The graphs' nodes are the rest.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        condition: Graph,
        body: Graph,
        initial: Sequence[Any],
        scope: Scope,
    ) -> None:
        self._evaluator = evaluator
        self._nodes = list({node.name: node for node in (*condition.nodes, *body.nodes)}.values())
        self._static = {ref: value for ref, value in scope.items() if all_static(value)}
        self._updates = dict(zip(map(Ref, body.parameters), body.results))
        self.start = {ref: v for ref, v in zip(self._updates, initial) if _is_counter(v)}
        while True:
            self._counted = self._follow_counters()
            kept = {ref: v for ref, v in self.start.items() if self.determine(self._updates[ref])}
            if len(kept) == len(self.start):
                break
            self.start = kept
        self._terms = _conjuncts(condition)

    def _follow_counters(self) -> set[str]:
        counted = {ref.node for ref in self.start}
        for node in self._nodes:
            pure = not node.graphs and node.role is not Role.RANDOM
            if pure and all(ref.node in counted or ref in self._static for ref in node.operands):
                counted.add(node.name)
        return counted

    def determine(self, ref: Ref | None) -> bool:
        """Whether the counters alone give the value of `ref` at every step."""
        return ref is None or ref.node in self._counted or ref in self._static

    def evaluate(self, counters: Scope, refs: Iterable[Ref]) -> Scope:
        """A scope that holds `refs` as they are when the counters have these values."""
        scope = self._static | counters
        self._evaluator.run(ancestors(self._nodes, (ref.node for ref in refs)), scope)
        return scope

    def tabulate(self, indices: dict[Ref, int | None], at_least: int) -> CounterTable:
        """Counts the steps, and tabulates no fewer than `at_least`.

        Args:
            indices: List indices to tabulate, each with the length that it must stay under, if any.
        """
        terms = [ref for ref in self._terms if self.determine(ref)]
        exact = len(terms) == len(self._terms)
        # When values end the loop, it still cannot run off the end of a list.
        ends = {} if exact else {ref: size for ref, size in indices.items() if size is not None}
        counting = any(ref not in self._static for ref in (*terms, *ends))
        if not counting and not at_least:
            return CounterTable(None, exact, {})
        watched = [*self.start, *indices]

        def take_step(counters: Scope) -> tuple[Tensor, Scope, Scope]:
            scope = self.evaluate(
                counters, [*terms, *watched, *(self._updates[r] for r in counters)]
            )
            going = [jnp.all(scope[ref]) for ref in terms]
            going += [jnp.all((scope[ref] >= 0) & (scope[ref] < n)) for ref, n in ends.items()]
            following = {
                ref: jnp.asarray(scope[self._updates[ref]], now.dtype).reshape(now.shape)
                for ref, now in counters.items()
            }
            return jnp.all(jnp.asarray(going)), following, {ref: scope[ref] for ref in watched}

        longest = max(at_least, _LONGEST_SCAN if counting else 0)
        with outside_the_trace():
            steps, values = _tabulate(take_step, self.start, at_least, longest)
        return CounterTable(steps if steps <= longest else None, exact, values)


def _is_counter(value: Any) -> bool:
    return is_static(value) and value.size == 1 and value.dtype.kind in "biu"


def _conjuncts(condition: Graph) -> list[Ref]:
    """The tensors that must all be true for the loop to go on."""
    ands: dict[Ref, Node] = {Ref(n.name): n for n in condition.nodes if n.role is Role.AND}
    found = reachable(condition.results, lambda ref: ands[ref].operands if ref in ands else ())
    return sorted(ref for ref in found if ref not in ands)


def _tabulate(
    take_step: Callable[[Scope], tuple[Tensor, Scope, Scope]],
    start: Scope,
    shortest: int,
    longest: int,
) -> tuple[int, dict[Ref, np.ndarray]]:
    """The first step at which `take_step` says stop, or `longest + 1`, and its rows up to there."""
    never = longest + 1

    def unfinished(state: tuple[Any, ...]) -> Tensor:
        step, stop, _, _ = state
        return (step <= longest) & ((stop == never) | (step <= shortest))

    def advance(state: tuple[Any, ...]) -> tuple[Any, ...]:
        step, stop, counters, table = state
        going, counters, row = take_step(counters)
        table = {ref: column.at[step].set(row[ref]) for ref, column in table.items()}
        return step + 1, jnp.where(going, stop, jnp.minimum(stop, step)), counters, table

    @jax.jit
    def run(start: Scope) -> tuple[Any, ...]:
        row = jax.eval_shape(take_step, start)[2]
        table = {ref: jnp.zeros((never, *like.shape), like.dtype) for ref, like in row.items()}
        return lax.while_loop(unfinished, advance, (np.int32(0), np.int32(never), start, table))

    rows, stop, _, table = run(start)
    return int(stop), {ref: np.asarray(column)[: int(rows)] for ref, column in table.items()}
