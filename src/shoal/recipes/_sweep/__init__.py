"""`shoal tune`: a sweep whose trials are runs of a recipe."""
