"""Local and remote file access for both data and checkpoints: atomic writes, retries, fsspec and URL redaction."""
