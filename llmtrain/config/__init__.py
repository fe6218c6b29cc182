"""Typed settings: their schema, their composition with Hydra, and their validation."""
