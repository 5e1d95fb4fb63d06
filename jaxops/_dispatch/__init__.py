"""Chooses what runs a formula, and makes kernels compose with JAX's transformations."""
