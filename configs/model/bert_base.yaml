# BERT's blocks, without the segment embeddings, the embedding norm and the head's extra layer.
# The paper has dropout: 0.1.
objective: masked
dim: 768
layers: 12
heads: 12
norm: layer
norm_place: post
norm_eps: 1.0e-12
bias: true
feed_forward: gelu
positions: learned
learned_positions: 512
init: normal
qk_norm: false
tie_embeddings: true
default_vocab_size: 30522
