"""Time every model and call on shapes drawn from a seed: `python -m benchmarks.sweep SEED`."""
