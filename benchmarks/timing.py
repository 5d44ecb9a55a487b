"""Contenders, and the race in which they take turns."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np

OURS = "jaxops"
MODES = ("forward", "gradient")


@dataclass
class Contender:
    """One way to do some work. `run` blocks, and `results` puts what it gave in jaxops' layout."""

    run: Callable
    results: Callable = lambda result: jax.tree.leaves(result)
    is_jax: bool = False
    compile_seconds: float | None = None
    temporary_bytes: int | None = None


@dataclass
class Row:
    """Some work, with the floating-point operations and the bytes that its forward pass needs.

    `contenders` maps a name to a function from the mode to a `Contender`, or to `None`.
    """

    label: str
    flops: float
    bytes: float
    contenders: dict[str, Callable] = field(default_factory=dict)
    modes: tuple[str, ...] = MODES
    gradient_work: int = 3  # a gradient usually repeats each product for both of its operands
    kinks: bool = False  # whether some of millions of ReLU inputs round to the other side of zero


def squares(result):
    floats = [y for y in jax.tree.leaves(result) if jnp.issubdtype(y.dtype, jnp.floating)]
    return sum(jnp.sum(y**2) for y in floats)


def in_jax(function, *arguments, fixed=(), results=jax.tree.leaves):
    """`function(*arguments, *fixed)`, and its gradient of the sum of squares in `arguments`."""

    def prepare(mode):
        def forward(arguments, fixed):
            return function(*arguments, *fixed)

        gradient = jax.value_and_grad(lambda *given: squares(forward(*given)))
        given = jax.device_put((arguments, fixed))
        start = time.perf_counter()
        compiled = jax.jit(forward if mode == "forward" else gradient).lower(*given).compile()
        seconds = time.perf_counter() - start
        temporaries = compiled.memory_analysis().temp_size_in_bytes
        return Contender(
            lambda: jax.block_until_ready(compiled(*given)), results, True, seconds, temporaries
        )

    return prepare


def in_torch(function, *arguments, results=lambda arrays: arrays):
    """The same for PyTorch. `arguments` are tensors, and `results` rearranges NumPy arrays."""
    import torch

    def forward():
        with torch.no_grad():
            return [function(*arguments)]

    def gradient():
        loss = (function(*arguments) ** 2).sum()
        return [loss, *torch.autograd.grad(loss, arguments)]

    def prepare(mode):
        def run():
            tensors = forward() if mode == "forward" else gradient()
            if tensors[0].is_cuda:
                torch.cuda.synchronize()
            return tensors

        return Contender(run, lambda tensors: results([t.detach().cpu().numpy() for t in tensors]))

    return prepare


def tensor(array):
    """A PyTorch leaf on the kind of device that JAX uses."""
    import torch

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    return torch.tensor(np.asarray(array), device=device, requires_grad=True)


def check_agreement(contenders, kinks):
    # A GPU multiplies float32 in TF32 by default.
    tolerance = 2e-3 if jax.default_backend() == "cpu" else 5e-2
    tolerance = max(tolerance, 1e-2 * kinks)
    ours = contenders[OURS].results(contenders[OURS].run())
    for name, contender in contenders.items():
        for expected, got in zip(ours, contender.results(contender.run())):
            expected, got = np.asarray(expected, float), np.asarray(got, float)
            error = np.linalg.norm(expected.ravel() - got.ravel())
            if not error <= tolerance * np.linalg.norm(expected.ravel()) + 1e-5:
                raise AssertionError(f"{name} disagrees with {OURS}: {error=}, {expected.shape=}")


def race(runs, turns=4, turn_seconds=0.1):
    """The best time of each function, in seconds."""
    best = dict.fromkeys(runs, np.inf)
    for turn in range(turns):
        for name, run in runs.items():
            if turn >= 2 and best[name] > 20 * max(min(best.values()), 0.02):
                continue  # hopelessly behind
            time.sleep(0.03)  # for the last contender's threads to stop spinning
            end = time.perf_counter() + turn_seconds
            while True:
                start = time.perf_counter()
                run()
                best[name] = min(best[name], (now := time.perf_counter()) - start)
                if now > end:
                    break
    return best


def ratio(first, second):
    best = race({"first": first, "second": second})
    return best["first"] / best["second"]


def measure(row, mode):
    """One line of the results table."""
    prepared = {name: prepare(mode) for name, prepare in row.contenders.items()}
    contenders = {name: contender for name, contender in prepared.items() if contender}
    check_agreement(contenders, row.kinks and mode == "gradient")
    return {
        "row": row.label,
        "mode": mode,
        "seconds": race({name: contender.run for name, contender in contenders.items()}),
        "jax_peers": [name for name, c in contenders.items() if c.is_jax and name != OURS],
        "compile_seconds": contenders[OURS].compile_seconds,
        "temporary_bytes": contenders[OURS].temporary_bytes,
        "flops": row.flops * (row.gradient_work if mode == "gradient" else 1),
        "bytes": row.bytes * (2 if mode == "gradient" else 1),
    }


def machine_rates():
    """The best float32 matrix-product rate and memory bandwidth that XLA reaches here."""
    a, stream = jnp.ones((2048, 2048)), [jnp.ones(2**26)]
    product, bump = jax.jit(jnp.matmul), jax.jit(lambda x: x + 1, donate_argnums=0)

    def sweep():
        stream[0] = bump(stream[0]).block_until_ready()

    best = race({"product": lambda: product(a, a).block_until_ready(), "sweep": sweep})
    return {
        "flops": 2 * len(a) ** 3 / best["product"],
        "bytes": 2 * stream[0].nbytes / best["sweep"],
    }


def normal(seed, *shape, scale=1.0):
    return (scale * np.random.default_rng(seed).standard_normal(shape)).astype(np.float32)
