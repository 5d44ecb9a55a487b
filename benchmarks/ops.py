"""The rows of the op families."""

import equinox.internal
import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax

from benchmarks import recurrent
from benchmarks.timing import OURS, Row, in_jax, in_torch, normal, tensor
from jaxops import control, conv, linalg

SEPARABLE = [
    (8, 112, 32, 64, 3, 1),
    (16, 56, 128, 128, 3, 2),
    (32, 14, 512, 512, 3, 1),
    (8, 28, 192, 192, 7, 1),
    (1, 56, 128, 128, 3, 1),
]
MATRICES = [(65536, 3), (32768, 4), (16384, 8), (4096, 16), (64, 128), (1, 1024)]
LOOP = [(30, 4096, 32, 128), (1000, 4096, 1, 16), (1000, 4096, 32, 128)]


def separable(batch, size, channels, out, kernel, stride):
    x = normal(0, batch, size, size, channels)
    depthwise = normal(1, kernel, kernel, channels, 1, scale=1 / kernel)
    pointwise = normal(2, channels, out, scale=channels**-0.5)
    # Equal padding on both sides spares PyTorch a copy.
    padding = [(kernel // 2, kernel // 2)] * 2

    def ours(*arguments):
        return conv.separable_conv2d(*arguments, strides=stride, padding=padding)

    def grouped(x, depthwise, pointwise):
        layout = "NHWC", "HWOI", "NHWC"
        return (
            lax.conv_general_dilated(
                x, depthwise, (stride, stride), padding, None, None, layout, channels
            )
            @ pointwise
        )

    def pytorch(x, depthwise, pointwise):
        mixed = torch.nn.functional.conv2d(x, depthwise, None, stride, kernel // 2, 1, channels)
        return torch.nn.functional.conv2d(mixed, pointwise)

    def from_torch(arrays):
        orders = (
            [(0, 2, 3, 1)] if len(arrays) == 1 else [(), (0, 2, 3, 1), (2, 3, 0, 1), (1, 0, 2, 3)]
        )
        return [array.transpose(order) for array, order in zip(arrays, orders)]

    tensors = x.transpose(0, 3, 1, 2), depthwise.transpose(2, 3, 0, 1), pointwise.T[..., None, None]
    tensors = [
        tensor(t).detach().contiguous(memory_format=torch.channels_last).requires_grad_()
        for t in tensors
    ]
    pixels = batch * (-(-size // stride)) ** 2
    return Row(
        str((batch, size, channels, out, kernel, stride)),
        2 * pixels * channels * (kernel**2 + out),
        x.nbytes + 4 * pixels * out,
        {
            OURS: in_jax(ours, x, depthwise, pointwise),
            "lax.conv": in_jax(grouped, x, depthwise, pointwise),
            "PyTorch": in_torch(pytorch, *tensors, results=from_torch),
        },
    )


def matrices(batch, n):
    """Well conditioned, with their rows shuffled so that they need pivoting."""
    a = normal(0, batch, n, n, scale=0.3 / n**0.5) + 3 * np.eye(n, dtype=np.float32)
    order = np.random.default_rng(1).permuted(np.broadcast_to(np.arange(n), (batch, n)), axis=1)
    return np.take_along_axis(a, order[..., None], 1)


def lu(batch, n):
    a = matrices(batch, n)
    contenders = {
        OURS: in_jax(linalg.lu, a),
        "lax.linalg": in_jax(lambda a: lax.linalg.lu(a)[::2], a),
        "PyTorch": in_torch(lambda a: torch.linalg.lu_factor(a).LU, tensor(a)),
    }
    return Row(str((batch, n)), batch * 2 * n**3 / 3, 2 * a.nbytes, contenders)


def solve(batch, n):
    a, b = matrices(batch, n), normal(2, batch, n, 1)
    contenders = {
        OURS: in_jax(linalg.solve, a, b),
        "jnp.linalg": in_jax(jnp.linalg.solve, a, b),
        "PyTorch": in_torch(torch.linalg.solve, tensor(a), tensor(b)),
    }
    return Row(
        str((batch, n)), batch * 2 * n**3 / 3, a.nbytes + 2 * b.nbytes, contenders, gradient_work=1
    )


def loop(steps, bound, batch, width):
    z, w = normal(0, batch, width), normal(1, width, width, scale=width**-0.5)

    def looped(while_loop):
        def run(z, w, steps):
            def body(state):
                return state[0] + 1, state[1] + jnp.tanh(state[1] @ w) / steps

            return while_loop(lambda state: state[0] < steps, body, (jnp.int32(0), z))[1]

        return in_jax(run, z, w, fixed=(np.int32(steps),))

    def masked(cond, body, state):
        def step(state, _):
            return jax.tree.map(
                lambda new, old: jnp.where(cond(state), new, old), body(state), state
            ), None

        return lax.scan(step, state, length=bound)[0]

    def checkpointed(*arguments):
        return equinox.internal.while_loop(*arguments, max_steps=bound, kind="checkpointed")

    def eager(z, w):
        for _ in range(steps):
            z = z + torch.tanh(z @ w) / steps
        return z

    contenders = {
        OURS: looped(control.while_loop),
        "masked scan": looped(masked),
        "Equinox": looped(checkpointed),
        "PyTorch": in_torch(eager, tensor(z), tensor(w)),
    }
    return Row(
        str((steps, bound, batch, width)),
        2 * steps * batch * width**2,
        2 * z.nbytes + w.nbytes,
        contenders,
    )


FAMILIES = {
    "separable": lambda: (separable(*size) for size in SEPARABLE),
    "lstm": lambda: (recurrent.lstm(*size) for size in recurrent.SIZES),
    "gru": lambda: (recurrent.gru(*size) for size in recurrent.SIZES),
    "cell": lambda: (recurrent.own_cell(*size) for size in recurrent.SIZES[:3]),
    "lu": lambda: (lu(*size) for size in MATRICES),
    "solve": lambda: (solve(*size) for size in MATRICES),
    "loop": lambda: (loop(*size) for size in LOOP),
}
