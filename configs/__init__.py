"""Hydra config groups, installed as `llmtrain.configs`."""
