"""Files: named tensors, whole models, and atomic writes."""

from bitfold.io.atomic import atomic_file, atomic_folder
from bitfold.io.tensors import read_tensors, write_tensors
from bitfold.io.tree import load, save

__all__ = ["atomic_file", "atomic_folder", "load", "read_tensors", "save", "write_tensors"]
