"""Fast differentiable ops and loops for JAX, and a loader for old models."""
