"""Sharded checkpoints: safetensors and JSON, checksummed, published by a rename, and readable on any layout."""
