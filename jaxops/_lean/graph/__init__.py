"""A function and its gradient as graphs, and what is known of each primitive."""
