"""CPU time beside stock JAX, checkpointing and PyTorch: ``python -m benchmarks.speed``."""
