"""Sharded checkpoints: checksummed safetensors and JSON files, saved atomically, loadable with any parallelism."""
