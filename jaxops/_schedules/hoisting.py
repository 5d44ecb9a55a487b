"""For a cell that runs as a scan: its products of the inputs alone, for many steps at once."""

from collections import Counter
from functools import partial
from typing import Any

import jax

from jaxops._schedules.cell import Arrays, Product, Step, equation_of
from jaxops._schedules.program import Values, apply, variables
from jaxops._schedules.recurrence import as_rows

_HOISTED = ("add", "convert_element_type")  # as well as products


class Hoisted:
    """`step` is what is left for the scan."""

    def __init__(self, whole: Step) -> None:
        self._whole, self._ahead, work = whole, [], []
        known = {*whole.inputs, *whole.captured}
        for item in whole.work:
            if isinstance(item, Product):
                early = item.is_plain and item.operand in known
            else:
                early = item.primitive.name in _HOISTED and known >= {*variables(item.invars)}
            (self._ahead if early else work).append(item)
            known.update(equation_of(item).outvars * early)
        read = [v for item in work for v in variables(equation_of(item).invars)]
        uses = Counter([*read, *variables(whole.results)])
        rows = [v for v in uses if v in known and v not in whole.captured]
        self.step = whole._replace(work=work, inputs=rows, absorbed={})
        self._offsets: dict[int, Any] = {}
        for item in work:
            if not isinstance(item, Product) and item.primitive.name == "add":
                pair = variables(item.invars)
                if len(pair) == 2 and uses[pair[0]] == uses[pair[1]] == 1:
                    self._absorb(item, *pair)
                    self._absorb(item, *pair[::-1])

    def _absorb(self, addition: Any, row: Any, other: Any) -> None:
        """A row that is only added to a product shares that product's stacked cotangent."""
        for k, product in enumerate(self.step.products):
            fits = product.is_plain and product.equation.outvars[0] is other
            if fits and row in self.step.inputs and row.aval == other.aval:
                self._offsets[k], self.step.absorbed[addition.outvars[0]] = row, other
                self.step.inputs.remove(row)

    @property
    def bytes_ahead(self) -> Any:
        """The size of the products that are made ahead for one step."""
        types = [item.equation.outvars[0].aval for item in self._ahead if isinstance(item, Product)]
        return sum(aval.size * aval.dtype.itemsize for aval in types)

    def ahead(
        self, captured: Arrays, weights: Arrays, inputs: Arrays
    ) -> tuple[dict[int, jax.Array], Arrays]:
        """From inputs with time first: what to add to each product, and the step's own inputs."""
        values = Values(zip([*self._whole.captured, *self._whole.inputs], [*captured, *inputs]))
        for item in self._ahead:
            if isinstance(item, Product):
                x, matrix = values[item.operand], weights[item.number]
                y = item.function()(as_rows(x), matrix).reshape(*x.shape[:2], matrix.shape[1])
            else:
                stacked = set(variables(item.invars)).difference(self._whole.captured)
                axes = tuple(0 if any(a is v for v in stacked) else None for a in item.invars)
                y = jax.vmap(partial(apply, item), axes)(*map(values.read, item.invars))
            values[equation_of(item).outvars[0]] = y
        return {k: values[v] for k, v in self._offsets.items()}, [
            values[v] for v in self.step.inputs
        ]
