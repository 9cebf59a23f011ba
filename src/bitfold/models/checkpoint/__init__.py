"""Finds, opens, saves and exports model folders and GGUF files."""
