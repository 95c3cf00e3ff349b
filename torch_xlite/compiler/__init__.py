"""From a graph to a program: which tier runs it, emitting JAX, and the caches."""
