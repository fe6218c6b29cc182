"""Start a run from scratch, from a pretrained model, from another run, or from its latest checkpoint."""
