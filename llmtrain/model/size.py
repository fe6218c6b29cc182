"""What a shape costs, by arithmetic alone. `vocab_size` is the tokenizer's throughout."""

from llmtrain.config.model import ModelConfig
from llmtrain.config.schema import Config


def block_matrix_parameters(model: ModelConfig, active: bool = False) -> int:
    """Of one block, without cross-attention. `active` counts only the experts that one token uses."""
    experts = 1 if not model.experts.count else model.experts.top_k if active else model.experts.count
    return _attention_matrices(model) + experts * (2 + model.gated) * model.dim * model.ffn_dim


def matrix_parameters(model: ModelConfig, active: bool = False) -> int:
    """Of all blocks."""
    return model.depth * block_matrix_parameters(model, active) + _cross_layers(model) * _attention_matrices(model)


def count_parameters(model: ModelConfig, vocab_size: int, active: bool = False) -> int:
    norm = model.dim * (2 if model.bias and model.norm == "layer" else 1)
    attention_biases = (model.heads + 2 * model.kv_heads) * model.head_dim + model.dim
    attention = norm + 2 * model.head_dim * model.qk_norm + attention_biases * model.bias
    biases = ((1 + model.gated) * model.ffn_dim + model.dim) * model.bias
    feed_forward = norm + (model.experts.count * model.dim if model.experts.count else biases)
    rest_of_blocks = (model.depth + _cross_layers(model)) * attention + model.depth * feed_forward
    rows = (vocab_size + model.extra_ids) * (1 if model.tie_embeddings else 2) + model.position_rows
    return (
        matrix_parameters(model, active) + rest_of_blocks + norm * (1 + bool(model.encoder_layers)) + rows * model.dim
    )


def state_bytes(config: Config) -> int:
    """Weights and optimizer state, in fp32. Muon keeps one moment, and AdamW two, as is assumed of any other."""
    muon = matrix_parameters(config.model) * (config.optim.name == "muon")
    return 4 * (3 * count_parameters(config.model, config.tokenizer.vocab_size) - muon)


def training_flops(model: ModelConfig, vocab_size: int, tokens: float, attended_pairs: float = 0) -> float:
    """The matrix arithmetic of a forward and a backward pass, given the query-key pairs of a mean block."""
    block = block_matrix_parameters(model, active=True) + (model.experts.count or 0) * model.dim
    cross = _cross_layers(model) * 2 * model.dim * model.head_dim
    reading = (model.encoder_layers or 0) * block + cross * model.kv_heads
    writing = model.layers * block + cross * model.heads + (vocab_size + model.extra_ids) * model.dim
    read, written = model.token_shares
    attention = 12 * model.depth * model.heads * model.head_dim * attended_pairs
    return 6 * (read * reading + written * writing) * tokens + attention


def _attention_matrices(model: ModelConfig) -> int:
    return 2 * (model.heads + model.kv_heads) * model.head_dim * model.dim


def _cross_layers(model: ModelConfig) -> int:
    return model.layers if model.encoder_layers else 0
