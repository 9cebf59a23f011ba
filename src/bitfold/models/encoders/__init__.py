"""Models that turn texts or images into vectors or labels."""
