"""Where a run starts from: scratch, a model, another run, or its own checkpoint."""
