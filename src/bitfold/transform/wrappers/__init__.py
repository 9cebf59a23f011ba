"""The objects that stand for a user's model: a quantized one, and a student in training."""
