"""The model and batch sizes that the benchmarks use."""

from typing import NamedTuple


class Shape(NamedTuple):
    dim: int
    layers: int
    heads: int
    kv_heads: int
    ffn_dim: int
    vocab_size: int
    seq_len: int
    rows: int  # Per step.
    micro_rows: int  # Per micro-batch. All frameworks use the same, and share one GPU's memory.

    @property
    def batch_tokens(self):
        return self.rows * self.seq_len

    @property
    def document_tokens(self):
        """The mean document length. It is at least four contexts, so that document masks save llmtrain little."""
        return max(2048, 4 * self.seq_len)

    def settings(self):
        """The shape as llmtrain settings, apart from the vocabulary size, which comes from the tokenizer."""
        return [
            *(f"model.{key}={getattr(self, key)}" for key in ("dim", "layers", "heads", "kv_heads", "ffn_dim")),
            f"data.seq_len={self.seq_len}",
            f"train.batch_tokens={self.batch_tokens}",
            f"train.micro_batch_size={self.micro_rows}",
        ]


SHAPES = {
    "xs": Shape(64, 4, 2, 2, 192, 1024, 256, 16, 16),
    "s": Shape(96, 4, 3, 3, 256, 2048, 256, 16, 16),
    "m": Shape(128, 6, 4, 4, 352, 4096, 512, 16, 16),
    "benchmark": Shape(256, 4, 4, 4, 768, 4096, 256, 16, 16),
    "long": Shape(256, 4, 4, 4, 768, 4096, 2048, 2, 2),
    "vocabulary": Shape(256, 4, 4, 4, 768, 32768, 256, 16, 16),
    "long-vocabulary": Shape(256, 4, 4, 4, 768, 32768, 2048, 2, 2),
    "125m": Shape(768, 12, 6, 2, 2048, 50304, 1024, 256, 32),
    "1b": Shape(2048, 20, 16, 4, 5632, 32768, 4096, 32, 2),
}

# The shapes that are trained to the end, with their steps: about 10 tokens per parameter in the matmuls.
RUNGS = {"xs": 750, "s": 1500, "m": 2100, "125m": 4400, "1b": 74000}
