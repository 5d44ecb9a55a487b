"""Seeded loop bodies under stacks of transformations, each compared with a masked `lax.scan`.

    python -m tests.ops.loop_programs 0 500

runs those seeds on two CPU devices, and prints the ones that disagree.
"""

import contextlib
import random
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import checkify
from jax.sharding import AxisType, PartitionSpec

from jaxops import control
from tests.numerics import assert_close, normal

BOUND = 5

# Each loop gives the last state, the stacked outputs and the number of steps.


def by_scan(cond, body, init):
    def step(carry, _):
        live, steps, state = carry
        live &= cond(state)
        following, output = body(state)
        state = jax.tree.map(lambda new, old: jnp.where(live, new, old), following, state)
        return (live, steps + live, state), jnp.where(live, output, 0)

    starts = cond(init)
    (_, steps, state), outputs = lax.scan(step, (starts, 0 * starts, init), length=BOUND)
    return state, outputs, steps


def by_scan_while(cond, body, init):
    return control.scan_while(cond, body, init, max_steps=BOUND, checkpoints=4)


def by_while_loop(cond, body, init):
    def step(carry):
        steps, outputs, state = carry
        state, output = body(state)
        return steps + 1, outputs.at[steps].set(output), state

    start = 0, jnp.zeros((BOUND, 3)), init
    steps, outputs, state = control.while_loop(lambda c: cond(c[2]), step, start, max_steps=BOUND)
    return state, outputs, steps


# A part of a body gives its first leaf, and a function from `z` and that leaf to the next of both.


class Setting(NamedTuple):
    w: jax.Array
    x: jax.Array
    axis: str | None
    loop: object
    refs: list


def unused(_):
    """Its slope is infinite, but nothing reads it."""
    return 1.0, lambda z, _: (z, jnp.sqrt(jnp.sum(z - z)))


def constant(s):
    return s.w[0], lambda z, row: (z + 0.1 * row * z, row)


def clock(_):
    return 0.0, lambda z, t: (z + 0.1 * jnp.sqrt(t), t + 1)


def delayed(_):
    return jnp.zeros((2, 3)), lambda z, past: (z + 0.2 * past[0], jnp.stack([past[1], z]))


def integers(s):
    return 1, lambda z, n: (z + 0.1 * s.w[n % 3], 2 * n + jnp.argmax(z))


def buffer(_):
    def step(z, leaf):
        n, rows = leaf
        return z + 0.2 * rows[n], (n + 1, rows.at[n + 1].set(jnp.sin(z)))

    return (0, jnp.zeros((800, 3))), step


def _draws(make):
    def step(z, key):
        key, draw = jax.random.split(key)
        return z * (1 + 0.2 * jax.random.uniform(draw, (3,))), key

    return lambda _: (make(), step)


def collective(s):
    return None, lambda z, _: (z + 0.3 * (lax.pmean(z * z, s.axis) if s.axis else z * z), None)


def custom_jvp(_):
    halved = jax.custom_jvp(jnp.sin)
    halved.defjvp(lambda x, t: (jnp.sin(*x), 0.5 * jnp.cos(*x) * t[0]))
    return None, lambda z, _: (halved(z) + jax.nn.relu(z), None)


def custom_vjp(_):
    doubled = jax.custom_vjp(jnp.sin)
    doubled.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (2 * jnp.cos(x) * g,))
    return None, lambda z, _: (doubled(z), None)


def check(_):
    return None, lambda z, _: (z, checkify.check(jnp.isfinite(z).all(), "not finite"))


def _cosine(t):
    return np.cos(t)


def _ignore(_):
    pass


def callbacks(_):
    def step(z, t):
        jax.debug.callback(_ignore, z)
        like = jax.ShapeDtypeStruct((), jnp.float32)
        return z + 0.1 * jax.pure_callback(_cosine, like, t, vmap_method="sequential"), t + 1

    return jnp.float32(0), step


def ref(s):
    total = jax.new_ref(0 * s.x)

    def step(z, _):
        total[...] += z
        return z + 0.1 * total[...], None

    s.refs.append(total)
    return None, step


def branch(_):
    return None, lambda z, _: (lax.cond(z[0] > 0, jnp.sin, lambda z: z * z, z), None)


def nested(s):
    def step(z, _):
        def inner(state):
            return (state[0] + 1, jnp.sin(state[1] * s.w[1])), state[1]

        return s.loop(lambda state: state[0] < 2, inner, (0, z))[0][1] + 0.5 * z, None

    return None, step


PARTS = {
    "unused": unused,
    "constant": constant,
    "clock": clock,
    "delayed": delayed,
    "integers": integers,
    "buffer": buffer,
    "collective": collective,
    "custom_jvp": custom_jvp,
    "custom_vjp": custom_vjp,
    "check": check,
    "callbacks": callbacks,
    "ref": ref,
    "branch": branch,
    "nested": nested,
    "threefry": _draws(lambda: jax.random.key(1)),
    "raw key": _draws(lambda: jax.random.PRNGKey(1)),
    "rbg": _draws(lambda: jax.random.key(1, impl="rbg")),
    "unsafe_rbg": _draws(lambda: jax.random.key(1, impl="unsafe_rbg")),
}


# A transformation takes a scalar function of `w` and `x` to another.


def _mixed(tree):
    return sum(jnp.sum(jnp.sin(leaf + 1)) for leaf in jax.tree.leaves(tree))


def _rows(x, count):
    """One takes every step, one takes none, and the others stop in between."""
    return x * jnp.array([1.0, 30.0, 4.0, 7.0])[:count, None]


def _shard_map(f):
    def local(w, rows):
        return f(w, rows[0])[None]

    specs = {"in_specs": (PartitionSpec(), PartitionSpec("d")), "out_specs": PartitionSpec("d")}
    mapped = jax.shard_map(local, mesh=jax.make_mesh((2,), ("d",), (AxisType.Auto,)), **specs)
    return jax.jit(lambda w, x: _mixed(mapped(w, _rows(x, 3)[::2])))


def _explicit(f):
    def mapped(w, x):
        rows = jax.sharding.reshard(_rows(x, 4), PartitionSpec("d"))
        return _mixed(jax.vmap(f, (None, 0))(w, rows))

    return mapped


def _disable_jit(f):
    def plain(w, x):
        with jax.disable_jit():
            return f(w, x)

    return plain


TRANSFORMS = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "grad": lambda f: lambda w, x: _mixed(jax.grad(f, (0, 1))(w, x)),
    "grad in w": lambda f: lambda w, x: _mixed(jax.grad(f)(w, x)),
    "jvp": lambda f: lambda w, x: _mixed(jax.jvp(f, (w, x), (jnp.cos(w), jnp.cos(x)))),
    "vmap": lambda f: lambda w, x: _mixed(jax.vmap(f, (None, 0), 0, "rows")(w, _rows(x, 3))),
    "vmap in w": lambda f: lambda w, x: _mixed(jax.vmap(f, (0, None))(jnp.stack([w, -w]), x)),
    "checkify": lambda f: lambda w, x: checkify.checkify(f)(w, x)[1],
    "disable_jit": _disable_jit,
    "shard_map": _shard_map,
    "explicit": _explicit,
}
DERIVATIVES = ("grad", "grad in w", "jvp")
MESHES = ("shard_map", "explicit")


class Case(NamedTuple):
    loop: object
    parts: list[str]
    stack: list[str]  # from the inside out
    ragged: bool  # whether the number of steps depends on `x`

    def __str__(self):
        return f"{self.loop.__name__} {self.parts} under {self.stack}" + ", ragged" * self.ragged


def generate(seed):
    """Consecutive seeds go through all the parts and all the transformations."""
    rng, names, transforms = random.Random(seed), list(PARTS), list(TRANSFORMS)
    parts = {names[seed % len(names)], *rng.sample(names, 2)}
    stack = [transforms[seed % len(transforms)], rng.choice(DERIVATIVES)]
    others = [name for name in transforms if name not in (*stack, *MESHES)]
    stack += rng.sample(others, rng.randrange(2 if stack[0] in DERIVATIVES else 3))
    if "collective" in parts and not {"vmap", "shard_map"} & set(stack):
        stack.append("vmap")
    rng.shuffle(stack)
    if "check" in parts and "checkify" not in stack:
        stack.insert(rng.randrange(len(stack) + 1), "checkify")
    # A masked scan goes on writing to a Ref after its last step.
    ragged = "ref" not in parts and rng.random() < 0.6
    return Case(rng.choice([by_while_loop, by_scan_while]), sorted(parts), stack, ragged)


def evaluate(case, loop):
    axes = [{"vmap": "rows", "shard_map": "d"}.get(name) for name in case.stack]

    def function(w, x):
        setting = Setting(w, x, next(filter(None, axes), None), loop, [])
        leaves, steps = zip(*(PARTS[name](setting) for name in case.parts))

        def body(state):
            count, z, leaves = state
            following = []
            for step, leaf in zip(steps, leaves):
                z, leaf = step(z, leaf)
                following.append(leaf)
            return (count + 1, jnp.tanh(z @ w), tuple(following)), z

        def cond(state):
            return state[0] + (jnp.abs(x).sum() if case.ragged else 0) < BOUND

        init = 0, jnp.sin(x), leaves
        if jax.typeof(x).manual_axis_type.varying:  # a scan's types must be those that it keeps
            init = jax.tree.map(lambda leaf: jnp.where(x[0] == x[0], leaf, leaf), init)
        state, outputs, count = loop(cond, body, init)
        return _mixed([state[1], outputs, [ref[...] for ref in setting.refs]]) + 0.1 * count

    for name in case.stack:
        function = TRANSFORMS[name](function)
    explicit = "explicit" in case.stack
    with jax.set_mesh(jax.make_mesh((2,), ("d",))) if explicit else contextlib.nullcontext():
        return function(normal(0, 3, 3, scale=0.4), jnp.array([0.11, -0.23, 0.17]))


# The limits that the manual lists: the transformations, and words from the error.
LIMITS = [
    ({"vmap"}, "ties together rows"),
    ({"explicit"}, "ties together rows"),
    ({"checkify", "checkpoint"}, "NoDCEEffect"),
    ({"vmap", "vmap in w"}, "unbound axis name"),
]


def compare(case):
    """Whether the case is allowed. If it is, the loop must agree with the scan."""
    try:
        expected = evaluate(case, by_scan)
    except Exception:  # JAX refuses a stack in many ways
        return False
    if not np.isfinite(expected):
        return False
    try:
        actual = evaluate(case, case.loop)
    except (NotImplementedError, NameError) as error:
        if any(needs <= set(case.stack) and words in str(error) for needs, words in LIMITS):
            return False
        raise
    assert_close(actual, expected, 5e-4)
    return True


def main(start, stop, generate=generate, compare=compare):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_disable_most_optimizations", True)  # each program runs once
    compared = failed = 0
    for seed in range(start, stop):
        try:
            compared += compare(generate(seed))
        except Exception as error:
            failed += 1
            print(seed, generate(seed), repr(error)[:300], flush=True)
        if seed % 20 == 19:
            jax.clear_caches()
    print(f"{compared} agree, {failed} do not, and the rest are refused")
    return failed


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])) > 0)
