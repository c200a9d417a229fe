"""Internal: from a schedule and its sizes to what is put on a GPU's stream."""
