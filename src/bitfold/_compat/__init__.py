"""Everything that leans on parts of JAX, XLA or Flax with no promise of stability.

A new release of one of them should need changes in this folder alone.
"""
