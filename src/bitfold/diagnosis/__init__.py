"""Measures what quantizing cost a model, and finds the weights that are to blame."""
