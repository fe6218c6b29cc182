"""Estimate a training step's memory, and choose a micro-batch size that fits."""
