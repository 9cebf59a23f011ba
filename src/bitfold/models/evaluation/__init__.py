"""Measures a language model's quality and speed."""
