"""Other ways to make a part of a graph. Each module here knows one structure."""
