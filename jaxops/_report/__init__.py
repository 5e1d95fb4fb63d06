"""``jaxops.report`` and ``jaxops.compare``."""
