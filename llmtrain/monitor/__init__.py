"""A run's output: the console, `metrics.jsonl`, wandb and profiles."""
