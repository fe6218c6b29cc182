"""Generate a short sample during training, to show what the model has learned."""

import torch

from llmtrain.inference.decoding import Generation
from llmtrain.inference.sampling import Sampling
from llmtrain.model.packing import pack
from llmtrain.parallel.sharding import forward_only
from llmtrain.step.stepper import Stepper
from llmtrain.tokenizer import Tokenizer


def sample(stepper: Stepper, tokenizer: Tokenizer) -> str:
    """Sample from BOS with no prompt, or return "" if the model is not causal. Every rank must call this.

    `decode` is not used: the KV cache does not support a sharded model, and non-finite logits must not stop a run.
    """
    config, world = stepper.config, stepper.world
    if config.model.objective != "causal":
        return ""
    sampling = Sampling(seed=config.run.seed)
    generation = Generation([tokenizer.bos_id], config.eval.sample_tokens, tokenizer.stop_ids, config.data.seq_len)
    with torch.no_grad(), forward_only(stepper.model):
        while not generation.done:
            logits = stepper.model(pack([generation.context_tokens()]).to(world.device), logits_at=slice(-1, None))
            (token,) = sampling.sample(logits, [generation.next_rng_key])
            generation.append(int(world.max(token if world.is_rank_zero else 0)))  # All ranks use rank 0's token.
    return tokenizer.decode(generation.output)
