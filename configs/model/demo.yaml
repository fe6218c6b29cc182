# Small enough to learn something in two minutes on a laptop.
dim: 128
layers: 3
default_vocab_size: 2048
