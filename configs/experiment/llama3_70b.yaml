# @package _global_
# About one epoch of FineWeb-Edu, on 32 nodes.
defaults:
  - override /model: llama3_70b

data:
  train:
    web: {path: HuggingFaceFW/fineweb-edu, config: default}
  seq_len: 8192
tokenizer:
  path: HuggingFaceTB/SmolLM3-3B-Base # Llama 3's vocabulary, from a repository that is not gated.
  vocab_size: 128256
train:
  tokens: 1_300_000_000_000
  batch_tokens: 4_194_304
parallel:
  tensor: 4
slurm:
  nodes: 32
  gpus_per_node: 8
  time: "24:00:00"
