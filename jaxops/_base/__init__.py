"""Small helpers that know nothing of ops or kernels."""
