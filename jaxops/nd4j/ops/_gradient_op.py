"""`doDiff`, for every op at once: `jax.vjp` of its kernel."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxops.formats.samediff._ops.kernel import Counts, Kernel
from jaxops.graph.ir._nodes import Role
from jaxops.graph.ir._values import is_floating
from jaxops.nd4j._errors import Rejected, UnsupportedOperationException, blaming
from jaxops.nd4j._java import listed, present
from jaxops.nd4j._types import as_array
from jaxops.nd4j.ops._custom_op import DynamicCustomOp

# The gradient of these depends on more than the op's own inputs.
_NOT_LOCAL = (Role.SWITCH, Role.MERGE, Role.RANDOM)


class GradientOp(DynamicCustomOp):
    """An op whose kernel gives gradients. As in ND4J, it is never saved."""

    _is_gradient = True

    def __init__(
        self, name: str, graph: Any, inputs: Sequence[Any], kernel: Kernel, of: Sequence[Any] = ()
    ) -> None:
        super().__init__(name, graph, inputs)
        self._origin, self._of = replace(self._origin, kernel=kernel), of

    def _sources(self) -> list[Any]:
        """Also what it is the gradient of, since a change to that changes it."""
        return [*super()._sources(), *self._of]


def differentiate(op: Any, gradients: Sequence[Any]) -> list[Any]:
    kernel = op._kernel() if isinstance(op, DynamicCustomOp) else None
    if kernel is None or kernel.role in _NOT_LOCAL:
        hint = " Use sd.calculateGradients, which sees the whole graph." if kernel else ""
        raise UnsupportedOperationException(f"Op {str(op)!r} has no gradient of its own.{hint}")
    given = [k for k, gradient in enumerate(gradients) if gradient is not None]
    if op.sameDiff is None:
        with blaming(op.opName()):
            cotangents = {k: as_array(gradients[k]) for k in given}
            return _vjp(lambda *inputs: op._run(inputs), op._operands(), cotangents)

    dtypes = [variable.dataType().dtype for variable in op.outputVariables()]
    if len(gradients) > len(dtypes) or not op._args:
        raise Rejected(
            f"Op {str(op)!r} has {len(op._args)} inputs and {len(dtypes)} outputs, "
            f"but `doDiff` got {len(gradients)} gradients."
        )
    forward = kernel.op(op._operation(), dtypes).function

    def backward(first: Any, *rest: Any) -> tuple[Any, ...]:
        return tuple(_vjp(forward, [first, *rest[len(given) :]], dict(zip(given, rest))))

    first, *others = op._args
    input_types = [variable.dataType().dtype for variable in op._args]
    backward_kernel = Kernel(backward, Counts(), lambda *_: input_types)
    inputs = [first, *present(gradients), *others]  # ND4J's order for its `_bp` ops
    return GradientOp(f"{op.opName()}_bp", op.sameDiff, inputs, backward_kernel).outputVariables()


def _vjp(
    function: Callable[..., Any], inputs: Sequence[Any], cotangents: dict[int, Any]
) -> list[Any]:
    """A gradient for each input: zeros for those that are not floating point."""

    def floating_results(varied: dict[int, Any]) -> dict[int, Any]:
        results = listed(function(*(varied.get(k, x) for k, x in enumerate(inputs))))
        return {k: results[k] for k in cotangents if is_floating(results[k])}

    primals = {k: jnp.asarray(x) for k, x in enumerate(inputs) if is_floating(x)}
    results, pull_back = jax.vjp(floating_results, primals)
    (gradients,) = pull_back(
        {k: jnp.broadcast_to(cotangents[k], y.shape).astype(y.dtype) for k, y in results.items()}
    )
    return [gradients[k] if k in gradients else jnp.zeros_like(x) for k, x in enumerate(inputs)]
