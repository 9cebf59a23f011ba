"""Speed, memory and quality, beside the peers. Run `python -m benchmarks --help`."""
