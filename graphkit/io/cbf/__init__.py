"""Internal: CNTK's binary format."""
