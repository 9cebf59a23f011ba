"""Files: named tensors, whole models, exported programs, and atomic writes."""

from bitfold.io.atomic import atomic_file, atomic_folder
from bitfold.io.model_files import load, save
from bitfold.io.program_export import export_savedmodel, export_stablehlo
from bitfold.io.tensors import read_tensors, write_tensors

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
