"""Typed settings: their schema, their composition by Hydra, and the values derived from them."""
