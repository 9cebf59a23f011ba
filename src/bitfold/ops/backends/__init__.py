"""The implementations of the operations: in plain JAX, and as CPU and CUDA kernels."""
