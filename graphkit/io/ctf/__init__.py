"""Internal: CNTK's text format."""
