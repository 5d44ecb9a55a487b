"""One format-neutral graph: frames to structured loops, lowering to JAX, and `Model`."""
