# @package _global_
defaults:
  - override /model: demo

data:
  train: demo:shakespeare
  seq_len: 128
train:
  steps: 600
  batch_tokens: 2048
eval:
  sample_tokens: 200
