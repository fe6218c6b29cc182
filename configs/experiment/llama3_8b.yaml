# @package _global_
# 20 tokens per parameter, on 8 nodes.
defaults:
  - override /model: llama3_8b

data:
  train:
    web: {path: HuggingFaceFW/fineweb-edu, config: sample-350BT}
  seq_len: 8192
tokenizer:
  path: HuggingFaceTB/SmolLM3-3B-Base # Llama 3's vocabulary, from a repository that is not gated.
  vocab_size: 128256
train:
  tokens: 160_000_000_000
  batch_tokens: 2_097_152
run:
  dir: runs/llama3_8b # llama3_8b_long starts from this folder.
slurm:
  nodes: 8
  gpus_per_node: 8
  time: "24:00:00"
