# @package _global_
# 20 tokens per parameter, on one GPU.
defaults:
  - override /model: 125m

data:
  train:
    web: {path: HuggingFaceFW/fineweb-edu, config: sample-10BT}
  seq_len: 2048
train:
  tokens: 2_500_000_000
  batch_tokens: 262_144
slurm:
  nodes: 1
  gpus_per_node: 1
  time: "4:00:00"
