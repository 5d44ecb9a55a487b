"""`SameDiff.summary`."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from jaxops.nd4j.samediff._runner import Runner


def summary(sd: Runner) -> str:
    variables, ops = sd.variables(), sd.ops()
    readers = defaultdict(list)
    for op in ops:
        for variable in op._args:
            readers[variable].append(op.ownName)
    variable_rows = [
        (
            v.name(),
            v.getShape(),
            v.getVariableType(),
            v.dataType(),
            v._producer and v._producer.ownName,
            readers[v],
        )
        for v in variables
    ]
    op_rows = [
        (k, op.ownName, type(op).__name__, op.argNames(), [v.name() for v in op._results or ()])
        for k, op in enumerate(ops)
    ]
    lines = [
        "--- Summary ---",
        f"Variables: {len(variables)} ({sum(v._value is not None for v in variables)} with arrays)",
        f"Functions: {len(ops)}",
        f"Loss function variables: {sd.getLossVariables()}",
        "\n--- Variables ---",
        *_table([("Name", "Shape", "Kind", "Data type", "Output of", "Input to"), *variable_rows]),
        "\n--- Functions ---",
        *_table([("", "Name", "Class", "Inputs", "Outputs"), *op_rows]),
    ]
    return "\n".join(lines) + "\n"


def _cell(value: Any) -> str:
    text = "-" if value is None else str(value)
    return text if text.isprintable() else repr(text)  # a name from a file may hold escape codes


def _table(rows: Sequence[Sequence[Any]]) -> list[str]:
    cells = [[_cell(value) for value in row] for row in rows]
    widths = [min(max(map(len, column)), 60) for column in zip(*cells)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
