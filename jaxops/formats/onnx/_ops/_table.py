"""What the op tables share."""

from collections.abc import Mapping

from jaxops.graph.ir._nodes import Op
from jaxops.graph.ops._tables import Row, as_row

# An entry is one op for every opset, or else maps the first opset of each meaning to its op.
# One function often serves both an old attribute and the input that replaced it.
Table = Mapping[str, Op | Row | Mapping[int, Op | Row]]


def by_opset(domain: str, entries: Table) -> dict[str, dict[int, Row]]:
    """For each op type, the row of each meaning by its first opset."""
    return {
        op_type: {
            first: as_row(f"{domain}.{op_type}-{first}", version)
            for first, version in (entry if isinstance(entry, Mapping) else {0: entry}).items()
        }
        for op_type, entry in entries.items()
    }
