"""Operations: each has a plain JAX definition, and the busiest have a native kernel."""
