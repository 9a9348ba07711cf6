"""Where a model comes from: a file here, a recipe, the Hub or a checkpoint."""
