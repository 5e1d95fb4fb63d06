"""Activations fused with the gating or the matrix product that follows them."""
