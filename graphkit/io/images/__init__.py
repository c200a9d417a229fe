"""Internal: reading image files."""
