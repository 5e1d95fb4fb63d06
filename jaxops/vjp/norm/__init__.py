"""Layer, RMS, group and batch normalisation."""
