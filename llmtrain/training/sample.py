"""A few lines of text from the model, to show what it has learned."""

import numpy as np
import torch

from llmtrain.data.rows import Row
from llmtrain.objectives import causal_batch
from llmtrain.parallel.sharding import forward_only
from llmtrain.tokenizer import Tokenizer
from llmtrain.training.step import Stepper

TEMPERATURE = 0.8
TOP_K = 40


def sample(stepper: Stepper, tokenizer: Tokenizer) -> str:
    """Begin a document. All ranks take part, since each holds a shard, and follow the first one's draws."""
    config, world = stepper.config, stepper.world
    generator = torch.Generator().manual_seed(config.run.seed)
    tokens: list[int] = []
    with forward_only(stepper.model):
        while len(tokens) < config.eval.sample_tokens and tokenizer.eos_id not in tokens:
            # The row's last token is only a target, so any will do.
            recent = [*tokens, tokenizer.eos_id][-config.data.seq_len :]
            before = tokens[-len(recent)] if len(tokens) >= len(recent) else None
            row = Row(np.array(recent, np.int32), np.array([len(recent)], np.int32), before)
            batch = causal_batch([row], 1, len(recent), tokenizer.bos_id).to(world.device)
            logits = stepper.model(batch, logits_at=slice(-1, None))[0].cpu().nan_to_num()
            best, ids = logits.topk(min(TOP_K, len(logits)))
            drawn = int(ids[torch.multinomial((best / TEMPERATURE).softmax(0), 1, generator=generator)])
            tokens.append(int(world.max(drawn if world.is_first else 0)))
    return tokenizer.decode([token for token in tokens if token != tokenizer.eos_id])
