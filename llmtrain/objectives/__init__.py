"""Training objectives, which turn rows of packed tokens into a batch of inputs and targets."""

from collections.abc import Sequence

from llmtrain.config.schema import Config
from llmtrain.data.rows import Row
from llmtrain.model.batch import Batch
from llmtrain.objectives.causal import causal_batch
from llmtrain.objectives.masked import masked_batch
from llmtrain.objectives.noise import Noise
from llmtrain.objectives.span import span_batch

__all__ = ["causal_batch", "make_batch", "make_batches"]


def make_batch(rows: Sequence[Row], size: int, config: Config, bos_id: int) -> Batch:
    """Build one micro-batch, padded to `size` rows of full length."""
    model, seq_len = config.model, config.data.seq_len
    if model.objective == "causal":
        return causal_batch(rows, size, seq_len, bos_id)
    noise = Noise(model.noise, config.run.seed, config.tokenizer.vocab_size)
    return {"masked": masked_batch, "span": span_batch}[model.objective](rows, size, seq_len, bos_id, noise)


def make_batches(rows: Sequence[Row], count: int, size: int, config: Config, bos_id: int) -> list[Batch]:
    """Build exactly `count` micro-batches, even if `rows` is empty. FSDP needs the same number on every rank."""
    return [make_batch(rows[index * size : (index + 1) * size], size, config, bos_id) for index in range(count)]
