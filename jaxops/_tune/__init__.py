"""``python -m jaxops tune``: checks and times each backend, and writes the winners."""
