"""The `bitfold` command."""

from bitfold.cli.entry import main

__all__ = ["main"]
