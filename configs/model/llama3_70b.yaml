dim: 8192
layers: 80
heads: 64
kv_heads: 8
ffn_dim: 28672
qk_norm: false
default_vocab_size: 128256
rope:
  base: 500000.0
