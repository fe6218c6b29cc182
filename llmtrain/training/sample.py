"""A few lines of text from the model, to show what it has learned."""

from llmtrain.inference.decoding import write_uncached
from llmtrain.inference.drafts import Draft
from llmtrain.inference.sampling import Sampling
from llmtrain.parallel.sharding import forward_only
from llmtrain.step.stepper import Stepper
from llmtrain.tokenizer import Tokenizer


def sample(stepper: Stepper, tokenizer: Tokenizer) -> str:
    """Begin a document, if the model can. All ranks take part, since each holds a shard, and follow the first one."""
    config, world = stepper.config, stepper.world
    if config.model.objective != "causal":
        return ""

    def agree(token: int) -> int:
        return int(world.max(token if world.is_rank_zero else 0))

    draft = Draft([tokenizer.bos_id], config.eval.sample_tokens, tokenizer.stop_ids, config.data.seq_len)
    with forward_only(stepper.model):
        write_uncached(stepper.model, draft, Sampling(seed=config.run.seed), world.device, agree)
    return tokenizer.decode(draft.written)
