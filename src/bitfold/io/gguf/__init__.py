"""GGUF, llama.cpp's file format. Formats that have a twin there keep their codes and scales."""

from bitfold.io.gguf.block_types import Stored
from bitfold.io.gguf.reading import read_gguf
from bitfold.io.gguf.writing import Tensor, write_gguf

__all__ = ["Stored", "Tensor", "read_gguf", "write_gguf"]
