"""Files: named tensors, whole models, exported programs, and atomic writes."""

from bitfold.io.atomic import atomic_file, atomic_folder
from bitfold.io.programs import export_savedmodel, export_stablehlo
from bitfold.io.tensors import read_tensors, write_tensors
from bitfold.io.tree import load, save

__all__ = [
    "atomic_file",
    "atomic_folder",
    "export_savedmodel",
    "export_stablehlo",
    "load",
    "read_tensors",
    "save",
    "write_tensors",
]
