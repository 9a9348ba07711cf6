"""The cache, and the forms in which a reference is kept."""
