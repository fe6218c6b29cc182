dim: 3072
layers: 28
heads: 24
kv_heads: 8
ffn_dim: 8192
