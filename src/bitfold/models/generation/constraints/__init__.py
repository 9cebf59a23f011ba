"""Constrained decoding: from schemas and tools to a grammar, and from that to masks of tokens."""
