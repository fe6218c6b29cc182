"""Sharding, activation checkpointing and compilation, applied to a plain model from outside."""
