"""Finds equations that one kernel call can do together, however the model spelled them."""
