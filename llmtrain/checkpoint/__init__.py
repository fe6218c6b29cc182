"""Sharded checkpoints: safetensors and JSON files with checksums, saved atomically and loadable on any layout."""
