"""The two operations that are more than a plain module: attention, and the output layer with its loss."""
