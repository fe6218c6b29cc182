# @package _global_
# 20 tokens per parameter, on one node.
defaults:
  - override /model: 1b

data:
  train:
    web: {path: HuggingFaceFW/fineweb-edu, config: sample-100BT}
  seq_len: 4096
train:
  tokens: 21_000_000_000
  batch_tokens: 524_288
slurm:
  nodes: 1
  gpus_per_node: 8
  time: "24:00:00"
