"""Trains separable convolution -> LSTM -> linear on scikit-learn's handwritten digits.

It then times the same training step written in plain JAX.
"""

import time
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

from jaxops import conv, init, kernels, linalg, rnn

STEPS, BATCH, CHANNELS, UNITS = 1200, 64, 32, 64
PLOT = Path("out/digits_loss.png")


def create(key):
    keys = iter(jax.random.split(key, 6))
    blocks = [
        {
            "depthwise": init.relu(next(keys), (3, 3, channels, multiplier), fan_in=9),
            "pointwise": init.xavier(next(keys), (channels * multiplier, out)),
            "bias": jnp.zeros(out),
        }
        for channels, multiplier, out in [(1, 8, CHANNELS), (CHANNELS, 1, 16)]
    ]
    lstm = rnn.LSTMWeights.create(next(keys), inputs=8 * 16, units=UNITS)
    return blocks, lstm, (init.xavier(next(keys), (UNITS, 10)), jnp.zeros(10))


def with_jaxops(params, x):
    blocks, lstm, head = params
    for block in blocks:
        x = jax.nn.relu(conv.separable_conv2d(x, **block))
    _, state = rnn.lstm(x.reshape(len(x), 8, -1), lstm)  # one row of the image at each step
    return linalg.linear(state.hidden, *head)


def in_plain_jax(params, x):
    blocks, lstm, (weight, bias) = params
    for block in blocks:
        kernel, layout = block["depthwise"].reshape(3, 3, 1, -1), ("NHWC", "HWIO", "NHWC")
        x = lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, layout, x.shape[-1])
        x = jax.nn.relu(x @ block["pointwise"] + block["bias"])

    def step(state, row):
        i, f, g, o = jnp.split(row @ lstm.input + state[1] @ lstm.recurrent + lstm.bias, 4, -1)
        cell = jax.nn.sigmoid(f) * state[0] + jax.nn.sigmoid(i) * jnp.tanh(g)
        return (cell, jax.nn.sigmoid(o) * jnp.tanh(cell)), None

    zeros = jnp.zeros((len(x), UNITS))
    (_, hidden), _ = lax.scan(step, (zeros, zeros), x.reshape(len(x), 8, -1).swapaxes(0, 1))
    return hidden @ weight + bias


optimizer = optax.adamw(optax.cosine_onecycle_schedule(STEPS, 1e-2), weight_decay=0.05)


@partial(jax.jit, static_argnums=0)
def train_step(network, params, moments, images, labels):
    def loss_of(params):
        logits = network(params, images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    loss, gradients = jax.value_and_grad(loss_of)(params)
    updates, moments = optimizer.update(gradients, moments, params)
    return optax.apply_updates(params, updates), moments, loss


def step_time(network, *arguments):
    times = []
    for _ in range(30):
        start = time.perf_counter()
        jax.block_until_ready(train_step(network, *arguments))
        times.append(time.perf_counter() - start)
    return min(times)


def plot(losses):
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "step", "ylabel": "training loss"})
    axes.semilogy(losses)
    PLOT.parent.mkdir(exist_ok=True)
    figure.savefig(PLOT)


def main():
    digits = load_digits()
    images = (digits.images[..., None] / 16).astype(np.float32)
    images, held_out, labels, answers = train_test_split(
        images, digits.target, test_size=0.25, random_state=0
    )
    params = create(jax.random.key(0))
    for path in kernels.explain(with_jaxops, params, images[:BATCH]):
        print(path)
    moments, losses, rng = optimizer.init(params), [], np.random.default_rng(0)
    for _ in (bar := trange(STEPS, desc="training")):
        rows = rng.choice(len(images), BATCH, replace=False)
        batch = (
            images[rows] + 0.15 * rng.standard_normal(images[rows].shape, np.float32),
            labels[rows],
        )
        params, moments, loss = train_step(with_jaxops, params, moments, *batch)
        losses.append(float(loss))
        bar.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)

    logits, plain = (jax.jit(network)(params, held_out) for network in (with_jaxops, in_plain_jax))
    print(
        f"Held-out accuracy: {np.mean(logits.argmax(-1) == answers):.1%} of {len(answers)} digits"
    )
    print(f"Largest difference from plain JAX's logits: {jnp.abs(logits - plain).max():.1e}")
    ours, theirs = (step_time(n, params, moments, *batch) for n in (with_jaxops, in_plain_jax))
    print(f"Step time: {1e3 * ours:.1f} ms with jaxops, {1e3 * theirs:.1f} ms in plain JAX")
    plot(losses)
    print(f"Saved the loss curve as {PLOT}")


if __name__ == "__main__":
    main()
