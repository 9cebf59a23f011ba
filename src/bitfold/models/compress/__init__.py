"""Quantizes checkpoints, and tunes quantized language models."""
