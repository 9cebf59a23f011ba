"""Packed arrays: their formats, their layout in memory and in files, and rounding into them."""
