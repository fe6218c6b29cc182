# 5.5M parameters.
dim: 256
layers: 4
heads: 4
