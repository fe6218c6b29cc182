"""One training step: build the model and its optimizer, and update the weights."""
