dim: 1024
layers: 24
heads: 8
kv_heads: 4
ffn_dim: 2816
