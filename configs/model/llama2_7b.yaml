dim: 4096
layers: 32
heads: 32
kv_heads: 32
ffn_dim: 11008
qk_norm: false
default_vocab_size: 32000
