"""Triton kernels for row reductions, through jax-triton. Nothing here knows an op by name.

Importing this package does not import Triton; the first kernel to be traced does.
"""

from jaxops._triton.install import check_install, interpreting, is_usable

__all__ = ["check_install", "interpreting", "is_usable"]
