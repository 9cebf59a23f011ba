"""Measures what quantizing cost a model, and finds the weights that are to blame."""

from bitfold.diagnosis.causes import Cause
from bitfold.diagnosis.comparison import Comparison, compare

__all__ = ["Cause", "Comparison", "compare"]
