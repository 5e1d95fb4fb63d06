"""Runs the part of a graph around a large array in a loop over tiles, so that it is never whole."""
