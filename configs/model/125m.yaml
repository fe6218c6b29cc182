dim: 768
layers: 12
heads: 6
kv_heads: 2
ffn_dim: 2048
