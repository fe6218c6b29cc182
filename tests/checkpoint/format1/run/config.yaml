model:
  dim: 8
  layers: 1
  heads: 2
  kv_heads: 1
  head_dim: 4
  ffn_dim: 64
  window: null
  qk_norm: true
  tie_embeddings: false
  norm_eps: 1.0e-05
  rope:
    base: 10000.0
    factor: 1.0
    original_context: 8192
    low_freq_factor: 1.0
    high_freq_factor: 4.0
  default_vocab_size: 4096
  attention: auto
data:
  train: corpus.jsonl
  val: null
  text_column: text
  text_split: file
  format: null
  token_dtype: null
  quoted: auto
  skip_bad_rows: false
  seq_len: 16
  cache_dir: null
  cache_gb: 20.0
tokenizer:
  path: null
  vocab_size: 280
train:
  steps: 8
  tokens: null
  epochs: null
  batch_tokens: 64
  micro_batch_size: null
  precision: fp32
  compile: false
  stop_at: null
optim:
  name: muon
  lr: 0.035
  embedding_lr_scale: 4.29
  head_lr_scale: 0.286
  gain_lr_scale: 0.229
  weight_decay: 0.05
  momentum: 0.95
  beta1: 0.8
  beta2: 0.95
  clip: 1.0
  schedule: wsd
  warmup_steps: 0
  decay_fraction: 0.7
  final_lr_fraction: 0.0
parallel:
  replicate: 1
  activation_checkpointing: auto
checkpoint:
  every: null
  minutes: 15.0
  keep: 3
eval:
  every: null
  tokens: 2097152
  sample_tokens: 0
log:
  every: 1
wandb:
  project: null
  entity: null
  mode: disabled
run:
  dir: null
  seed: 0
  deterministic: false
