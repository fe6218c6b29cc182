"""Pretrain LLaMA-style language models from raw text."""
