"""Running one case: its tensors, its serving conditions, its time limits and its diagnosis."""
