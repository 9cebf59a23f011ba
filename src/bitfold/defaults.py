"""Numbers of the library's that the command's help shows, and so must be had without JAX."""

BITS_PER_WEIGHT = 4.7  # The default recipe's budget.
MAX_SLOTS = 32  # Larger batches would not raise throughput.
