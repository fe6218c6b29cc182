dim: 2048
layers: 20
heads: 16
kv_heads: 4
ffn_dim: 5632
