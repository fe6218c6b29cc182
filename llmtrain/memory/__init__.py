"""The memory that a step needs, and the micro-batch size that fits."""
