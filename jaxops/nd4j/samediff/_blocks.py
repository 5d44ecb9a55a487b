"""`whileLoop` and `ifCond`: the frames and Switches that ND4J builds around a caller's lambdas."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from jaxops.nd4j._errors import IllegalStateException
from jaxops.nd4j._java import listed
from jaxops.nd4j._types import DataType
from jaxops.nd4j.ops._control import Enter, Exit, Merge, NextIteration, Switch
from jaxops.nd4j.samediff._store import GraphStore, Region
from jaxops.nd4j.samediff._variable import SDVariable


def while_loop(
    sd: GraphStore,
    name: str,
    initial: Sequence[SDVariable],
    cond: Callable[..., Any],
    body: Callable[..., Any],
) -> list[SDVariable]:
    if not initial:
        raise IllegalStateException("whileLoop: `loopVars` is empty.")
    with _block(sd, name) as frame:
        region = Region(lambda outer: Enter(sd, frame, outer, True).outputVariable())
        entered = [Enter(sd, frame, variable, False).outputVariable() for variable in initial]
        with _inside(sd, region):
            for variable in entered:
                variable._regions = sd._regions
            merges = [Merge(sd, variable, variable) for variable in entered]
            merged = [merge.outputVariable() for merge in merges]
            with sd.withNameScope("cond"):
                predicate = _predicate("whileLoop", cond(sd, list(merged)))
            leaving, staying = zip(*(Switch(sd, v, predicate).outputVariables() for v in merged))
            exits = [Exit(sd, variable).outputVariable() for variable in leaving]
            with sd.withNameScope("body"):
                results = listed(body(sd, list(staying)))
            _check_types("whileLoop: `body`", results, "`loopVars`", merged)
            for merge, result in zip(merges, results):
                merge.replaceArg(1, NextIteration(sd, result).outputVariable())
    for variable in exits:
        variable._regions = sd._regions
    return exits


def if_cond(
    sd: GraphStore, name: str, cond: Callable[..., Any], *bodies: Callable[..., Any]
) -> SDVariable:
    with _block(sd, name):
        with sd.withNameScope("cond"):
            predicate = _predicate("ifCond", cond(sd))
        switches: dict[SDVariable, list[SDVariable]] = {}

        def switched(outer: SDVariable) -> list[SDVariable]:
            if outer not in switches:
                switches[outer] = Switch(sd, outer, predicate).outputVariables()
            return switches[outer]

        results = []
        for scope, side, body in zip(("trueBody", "falseBody"), (1, 0), bodies):
            region = Region(lambda outer, side=side: switched(outer)[side])
            with sd.withNameScope(scope), _inside(sd, region):
                results.append(sd._admit(body(sd)))
        _check_types("ifCond: `trueBody`", results[:1], "`falseBody`", results[1:])
        return Merge(sd, *results).outputVariable()


@contextmanager
def _block(sd: GraphStore, name: str) -> Iterator[str]:
    """Opens a name scope that no other loop or conditional has, and yields its full name."""
    outer, unique = sd._scoped(""), sd._fresh(name)
    sd._blocks.add(unique)
    with sd.withNameScope(unique.removeprefix(outer)):
        yield unique


@contextmanager
def _inside(sd: GraphStore, region: Region) -> Iterator[None]:
    sd._regions = (*sd._regions, region)
    try:
        yield
    finally:
        sd._regions = sd._regions[:-1]


def _predicate(method: str, value: Any) -> SDVariable:
    if not isinstance(value, SDVariable) or value.dataType() is not DataType.BOOL:
        raise IllegalStateException(
            f"{method}: `cond` must give a BOOL variable, but gave {value!r}."
        )
    return value


def _check_types(
    what: str, results: Sequence[Any], other: str, expected: Sequence[SDVariable]
) -> None:
    got = [str(v.dataType()) if isinstance(v, SDVariable) else type(v).__name__ for v in results]
    wanted = [str(variable.dataType()) for variable in expected]
    if got != wanted:
        raise IllegalStateException(
            f"{what} must give variables of {wanted} like {other}, but gave {got}."
        )
