"""The ops, in a folder per family. ``core`` makes a custom VJP of each op's record."""
