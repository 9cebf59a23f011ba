"""Operations: each has a plain JAX definition, and the busiest have a native kernel."""

from bitfold.ops import cuda_check
from bitfold.ops.backends import cuda

cuda.checks.append(cuda_check.check)
