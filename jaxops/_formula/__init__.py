"""Formulas that XLA and the GPU kernels can both run."""
