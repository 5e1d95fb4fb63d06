"""Measurements behind the figures in the docs. Run from a checkout."""

from jaxops._report.compiler import allow_missing_gpu

allow_missing_gpu()
