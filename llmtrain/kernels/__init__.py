"""Operations that need more than plain PyTorch: attention, the fused cross-entropy and the experts' grouped matmul."""
