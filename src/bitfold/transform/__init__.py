"""Runs unedited float models on packed weights, by tracing them and replaying the trace."""
