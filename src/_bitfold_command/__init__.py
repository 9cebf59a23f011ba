"""Starts the `bitfold` command."""

from bitfold.cli.entry import run as main

__all__ = ["main"]
