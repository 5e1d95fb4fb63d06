"""Mosaic GPU kernels for any ``Fusion``. Nothing here knows an op by name.

Importing this package does not import Pallas; the first kernel to be traced does.
"""
