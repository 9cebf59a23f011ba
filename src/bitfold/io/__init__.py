"""Files: named tensors, whole models, and atomic writes."""

from bitfold.io.atomic import atomic_file, atomic_folder
from bitfold.io.tensors import read_tensors, write_tensors

__all__ = ["atomic_file", "atomic_folder", "read_tensors", "write_tensors"]
