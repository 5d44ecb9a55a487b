"""A graph as JAX code: the evaluator, loops, branches and lists."""
