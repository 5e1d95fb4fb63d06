"""Proposes plans, and chooses among them by their estimated peak and their work."""
