model:
  objective: causal
  dim: 8
  layers: 1
  encoder_layers: null
  heads: 2
  kv_heads: 1
  head_dim: 4
  ffn_dim: 64
  window: null
  full_every: null
  qk_norm: true
  tie_embeddings: false
  norm: rms
  norm_place: pre
  norm_eps: 1.0e-05
  bias: false
  feed_forward: swiglu
  positions: rope
  learned_positions: null
  init: recipe
  dropout: 0.0
  attention_dropout: 0.0
  rope:
    base: 10000.0
    factor: 1.0
    original_context: 8192
    low_freq_factor: 1.0
    high_freq_factor: 4.0
  experts:
    count: null
    top_k: 2
    renormalise: true
    balance: 0.01
  noise:
    fraction: 0.15
    span: 3.0
    sentinels: 100
  default_vocab_size: 4096
  max_context: null
  attention: auto
  not_inherited: null
data:
  train: corpus.jsonl
  val: null
  text_column: text
  text_split: file
  format: null
  token_dtype: null
  quoted: auto
  include: null
  exclude: null
  skip_bad_rows: false
  skip_files: null
  accept_changes: null
  seq_len: 16
  cache_dir: null
  cache_gb: 0.0
tokenizer:
  path: null
  vocab_size: 280
  allow_lossy: false
train:
  steps: 4
  tokens: null
  epochs: null
  batch_tokens: 64
  micro_batch_size: null
  precision: fp32
  compile: false
  stop_at: null
  init_from: null
  branch_from: null
optim:
  name: muon
  lr: 0.035
  embedding_lr_scale: 4.29
  head_lr_scale: 0.286
  gain_lr_scale: 0.229
  weight_decay: 0.05
  momentum: 0.95
  beta1: 0.000781
  beta2: 0.995
  clip: 1.0
  schedule: wsd
  warmup_steps: 0
  decay_fraction: 0.7
  final_lr_fraction: 0.0
parallel:
  replicate: 1
  tensor: 1
  context: 1
  activation_checkpointing: auto
  offload: false
  fp8: false
  fp8_scaling: rowwise
checkpoint:
  every: null
  minutes: 15.0
  keep: 1
  milestone_every: null
  from_step: null
  history: null
  remote: null
guard:
  enabled: true
  loss_rise: 0.25
  grad_norm_factor: 5.0
  rollbacks: 3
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
profile:
  steps: null
  all_ranks: false
run:
  dir: null
  seed: 0
  deterministic: false
job:
  minutes: null
  timeout_s: 300.0
  slow_timeout_s: 7200.0
slurm:
  nodes: 1
  gpus_per_node: 1
  cpus_per_node: null
  time: null
  warning_minutes: null
  retries: 3
  partition: null
  account: null
  qos: null
  name: null
  mail: null
  directives: null
  setup: null
  container: null
  mounts: null
  python: null
plan:
  gpu: h100
  gpus: null
  mfu: 0.4
  tflops: null
  network_gb_s: 25.0
  memory_gib: null
