"""Numbers of the library's that the command's help shows, and so must be had without JAX."""

BITS_PER_WEIGHT = 4.7  # The default recipe's budget.
SPEECH_BITS_PER_WEIGHT = 5.5  # With fewer, Whisper gets words wrong that it knew.
MAX_SLOTS = 32  # Larger batches would not raise throughput.
