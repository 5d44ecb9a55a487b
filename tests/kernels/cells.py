"""Cells as people write them. Each takes a source of weights, and the sizes."""

import jax
import jax.numpy as jnp
from jax import lax


def normalised(z):
    return (z - z.mean(-1, keepdims=True)) * lax.rsqrt(z.var(-1, keepdims=True) + 1e-2)


def layer_norm_lstm(weight, batch, inputs, units):
    half = (units + 1) // 2
    w, r, out = weight(inputs, 4 * units), weight(half, 4 * units), weight(units, half)
    gain, bias = 1 + weight(4 * units), weight(4 * units)

    def cell(x, state):
        i, f, g, o = jnp.split(normalised(x @ w + state[1] @ r) * gain + bias, 4, -1)
        c = jax.nn.sigmoid(f) * state[0] + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = (jax.nn.sigmoid(o) * jnp.tanh(c)) @ out
        return h, (c, h)

    return cell, (weight(batch, units), weight(batch, half))


def norm_for_each_gate(weight, batch, inputs, units):
    w, gain = weight(inputs + units, 3, units), 1 + weight(3, units)

    def cell(x, h):
        z = normalised(jnp.einsum("bi,igu->bgu", jnp.concatenate([x, h], 1), w)) * gain
        h = jax.nn.sigmoid(z[:, 0]) * h + jax.nn.silu(z[:, 1]) * jnp.tanh(z[:, 2])
        return h, h

    return cell, weight(batch, units)


def dropout_and_readout(weight, batch, inputs, units):
    w, r, out, leak = weight(units, inputs), weight(units, units), weight(units, 3), weight()
    mask, gain = weight(batch, units) > 0, weight(batch, units)

    def cell(x, h):
        h = jax.nn.leaky_relu((w @ x.T).T + jnp.where(mask, h * gain, 0) @ r.T, leak)
        return {"scores": jax.nn.log_softmax(h @ out), "size": (h**2).sum(-1)}, h

    return cell, weight(batch, units)


def attention_over_slots(weight, batch, inputs, units):
    w, query = weight(inputs, units), weight(units, units)

    def cell(x, slots):
        new = jax.nn.gelu(x @ w, approximate=False)
        scores = jax.nn.softmax(((slots @ query) * new[:, None]).sum(-1))
        read = (scores[..., None] * slots).sum(1)
        written = jnp.stack([jnp.tanh(read + new), jnp.sin(slots[:, 0])], 1)
        return read, jnp.concatenate([written, slots[:, 1:2]], 1)

    return cell, weight(batch, 3, units)


@jax.custom_jvp
def spike(v):
    return (v > 0.1).astype(v.dtype)


spike.defjvp(lambda p, t: (spike(*p), t[0] / (1 + abs(p[0])) ** 2))


@jax.custom_vjp
def halve_gradient(v):
    return v


halve_gradient.defvjp(lambda v: (v, None), lambda _, g: (g / 2,))


def spiking(weight, batch, inputs, units):
    w, r, decay = weight(inputs, units), weight(units, units), weight(units)

    def cell(x, v):
        v = jnp.exp(-jax.nn.softplus(decay)) * halve_gradient(v) + x @ w + spike(v) @ r
        return jax.nn.relu(v), jnp.clip(v, -1, 1)

    return cell, weight(batch, units)


def no_weights(weight, batch, inputs, units):
    def cell(x, state):
        peak, total = state
        shifted = jnp.pad(x[:, 1:], [(0, 0), (0, 1)]) if inputs > 1 else x
        return shifted - peak[:, None], (jnp.maximum(peak, x.max(-1)), jax.nn.elu(total) + x)

    return cell, (weight(batch), weight(batch, inputs))


FUSED = [
    layer_norm_lstm,
    norm_for_each_gate,
    dropout_and_readout,
    attention_over_slots,
    spiking,
    no_weights,
]
