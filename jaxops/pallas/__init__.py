"""Mosaic GPU kernels for any ``Fusion``. Nothing here knows an op by name.

Importing this package does not import Pallas; the first kernel to be traced does.
"""

from jaxops.pallas.devices import available_kernel
from jaxops.pallas.dispatch import Request, require_gpu, run

__all__ = ["Request", "available_kernel", "require_gpu", "run"]
