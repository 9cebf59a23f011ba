"""Views of packed weights, and the three operations on them: read, multiply and ragged multiply."""
