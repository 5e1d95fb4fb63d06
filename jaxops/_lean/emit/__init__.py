"""The last stage, which turns a plan into JAX calls."""
