"""`doDiff`, for every op at once: `jax.vjp` of its kernel."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxops.formats.samediff._ops.kernel import Counts, Kernel
from jaxops.graph.ir._nodes import Role
from jaxops.graph.ir._values import is_floating
from jaxops.nd4j._errors import Rejected, UnsupportedOperationException, blaming
from jaxops.nd4j._java import listed
from jaxops.nd4j._types import as_array
from jaxops.nd4j.ops._kernel_op import KernelOp

# The gradient of these depends on more than the op's own inputs.
_NOT_LOCAL = (Role.SWITCH, Role.MERGE, Role.RANDOM)


def local_kernel(op: KernelOp) -> Kernel:
    """The op's kernel, if the op can be differentiated by itself."""
    kernel = op._kernel()
    if kernel is None or kernel.role in _NOT_LOCAL:
        hint = " Use sd.calculateGradients, which sees the whole graph." if kernel else ""
        raise UnsupportedOperationException(f"Op {str(op)!r} has no gradient of its own.{hint}")
    return kernel


def array_gradients(op: KernelOp, gradients: Sequence[Any]) -> list[Any]:
    with blaming(op.opName()):
        cotangents = {k: as_array(g) for k, g in enumerate(gradients) if g is not None}
        return _vjp(lambda *inputs: op._run(inputs), op._operands(), cotangents)


def backward_kernel(op: KernelOp, kernel: Kernel, gradients: Sequence[Any]) -> Kernel:
    """Takes the op's first input, the gradients that are given, and then its other inputs."""
    given = [k for k, gradient in enumerate(gradients) if gradient is not None]
    dtypes = [variable.dataType().dtype for variable in op.outputVariables()]
    if len(gradients) > len(dtypes) or not op._args:
        raise Rejected(
            f"Op {str(op)!r} has {len(op._args)} inputs and {len(dtypes)} outputs, "
            f"but `doDiff` got {len(gradients)} gradients."
        )
    forward = kernel.bound(op._operation(), dtypes)

    def backward(first: Any, *rest: Any) -> tuple[Any, ...]:
        return tuple(_vjp(forward, [first, *rest[len(given) :]], dict(zip(given, rest))))

    input_types = [variable.dataType().dtype for variable in op._args]
    return Kernel(backward, Counts(), lambda *_: input_types)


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
