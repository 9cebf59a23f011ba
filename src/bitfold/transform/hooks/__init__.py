"""Packed weights with hooks around their kernel calls, for calibration, training and adapters."""
