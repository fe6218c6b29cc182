"""Sharding, recomputation and compilation, applied to a plain model from outside."""
