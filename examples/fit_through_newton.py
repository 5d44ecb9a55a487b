"""Recovers the stiffness of a chain of springs by differentiating through a Newton solver.

Each spring pulls with `linear * d + cubic * d**3` at a stretch of `d`. Under a load the chain comes
to rest where the forces balance, and Newton's method finds that in a number of steps that depends
on the load.
"""

import jax
import jax.numpy as jnp
import optax
from tqdm import trange

from jaxops import control, linalg

MASSES = 4


def imbalance(positions, stiffness, load):
    stretch = jnp.diff(positions, prepend=0.0, append=0.0)  # both ends are fixed
    tension = stiffness[0] * stretch + stiffness[1] * stretch**3
    return jnp.diff(tension) + load


def rest(stiffness, load):
    def unbalanced(positions):
        return jnp.abs(imbalance(positions, stiffness, load)).max() > 1e-4

    def newton_step(positions):
        factors = linalg.lu(jax.jacfwd(imbalance)(positions, stiffness, load))
        return positions - linalg.lu_solve(factors, imbalance(positions, stiffness, load))

    return control.while_loop(unbalanced, newton_step, jnp.zeros(MASSES))


def main():
    truth = jnp.array([1.5, 0.4])
    loads = 2 * jax.random.normal(jax.random.key(0), (32, MASSES))
    rest_under_each = jax.vmap(rest, (None, 0))
    observed = rest_under_each(truth, loads)
    optimizer = optax.adam(0.05)

    @jax.jit
    def step(log_stiffness, moments):
        def misfit(log_stiffness):
            return jnp.mean((rest_under_each(jnp.exp(log_stiffness), loads) - observed) ** 2)

        updates, moments = optimizer.update(jax.grad(misfit)(log_stiffness), moments)
        return optax.apply_updates(log_stiffness, updates), moments

    log_stiffness = jnp.zeros(2)
    moments = optimizer.init(log_stiffness)
    for _ in trange(400, desc="fitting"):
        log_stiffness, moments = step(log_stiffness, moments)
    print("Fitted stiffness: linear {:.3f}, cubic {:.3f}".format(*jnp.exp(log_stiffness)))
    print("True stiffness:   linear {:.3f}, cubic {:.3f}".format(*truth))


if __name__ == "__main__":
    main()
