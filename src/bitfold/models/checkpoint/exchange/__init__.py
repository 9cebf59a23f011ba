"""Models in the formats of other tools: GGUF, compressed-tensors, GPTQ and AWQ."""
