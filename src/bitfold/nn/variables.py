"""Kinds of variable that Flax lacks."""

from flax import nnx


class Fixed(nnx.Variable):
    """A mask, a calibrated range or a random codebook, which is not trained."""
