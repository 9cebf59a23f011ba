"""GGUF, llama.cpp's file format. Formats that have a twin there keep their codes and scales."""
