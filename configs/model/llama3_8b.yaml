dim: 4096
layers: 32
heads: 32
kv_heads: 8
ffn_dim: 14336
qk_norm: false
default_vocab_size: 128256
rope:
  base: 500000.0
