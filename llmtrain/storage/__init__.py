"""Local and remote files, for both data and checkpoints: atomic writes, retries and redacted URLs."""
