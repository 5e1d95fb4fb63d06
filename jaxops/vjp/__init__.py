"""The ops, one file per family. ``core`` builds each custom VJP from its record."""
