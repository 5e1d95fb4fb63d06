"""Keeps only some of a loop's states, and runs the steps between them again."""
