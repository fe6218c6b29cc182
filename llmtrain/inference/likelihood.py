"""The log-likelihood of a continuation, given its context."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from llmtrain.errors import UserError
from llmtrain.inference.decoding import PROMPT_TOKENS_PER_BATCH, check_finite
from llmtrain.inference.tokens import Ids, as_ids, encode, encode_continuation, encode_pair
from llmtrain.model import Model
from llmtrain.model.packing import pack
from llmtrain.tokenizer import Tokenizer

LOGITS_PER_CHUNK = 2**24  # 64 MiB in fp32, whatever the vocabulary's size.


@dataclass(frozen=True)
class LogLikelihood:
    logprob: float  # In nats, summed over the continuation's tokens.
    is_greedy: bool  # Whether greedy decoding would produce the continuation.
    tokens: int


class Request(NamedTuple):
    inputs: tuple[int, ...]
    targets: list[int]  # Predicted at the last positions of `inputs`.


def make_request(pair: object, tokenizer: Tokenizer, max_length: int) -> Request:
    """Tokenize a (context, continuation) pair. The caller prefixes error messages with "Pair N"."""
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise UserError("must be a (context, continuation) tuple.")
    context, continuation = pair
    if isinstance(context, str) and isinstance(continuation, str):
        context_ids, targets = encode_pair(tokenizer, context, continuation)
    else:
        context_ids = encode(tokenizer, context) if isinstance(context, str) else _id_list(context, tokenizer)
        if isinstance(continuation, str):
            targets = (encode_continuation if tokenizer.decode(context_ids) else encode)(tokenizer, continuation)
        else:
            targets = _id_list(continuation, tokenizer)
    context_ids = [*(tokenizer.prefix_ids if isinstance(context, str) else ()), *context_ids] or [tokenizer.bos_id]
    inputs = (*context_ids, *targets)[:-1]
    if len(inputs) > max_length:
        raise UserError(
            f"needs {len(inputs):,} tokens of input, and the model's context length is {max_length:,}. Shorten it."
        )
    return Request(inputs, targets)


def _id_list(ids: Ids, tokenizer: Tokenizer) -> list[int]:
    if (tensor := as_ids(ids, tokenizer.vocab_size)).dim() != 1:
        raise UserError(f"must hold text or flat lists of token ids, not ids of shape {list(tensor.shape)}.")
    return tensor.tolist()


@torch.no_grad()
def log_likelihoods(model: Model, requests: Sequence[Request]) -> list[LogLikelihood]:
    """Score the requests. Those with the same input, such as one-token answers to a question, share a forward pass."""
    by_input = defaultdict[tuple[int, ...], list[int]](list)
    for index, request in enumerate(requests):
        if request.targets:
            by_input[request.inputs].append(index)

    results = [LogLikelihood(0.0, True, 0)] * len(requests)
    for batch in _batches(list(by_input)):
        indices, positions, end = list[int](), list[int](), 0
        for inputs in batch:
            end += len(inputs)
            for index in by_input[inputs]:
                indices.append(index)
                positions += range(end - len(requests[index].targets), end)
        targets = [token for index in indices for token in requests[index].targets]
        hidden = model.hidden_states(model.prepare(pack(batch).to(model.embedding.device)))
        logprobs, greedy = _score(model, hidden, positions, targets)
        counts = [len(requests[index].targets) for index in indices]
        for index, logprob, is_greedy in zip(indices, logprobs.split(counts), greedy.split(counts), strict=True):
            results[index] = LogLikelihood(logprob.sum().item(), bool(is_greedy.all()), len(logprob))
    return results


def _batches(sequences: list[tuple[int, ...]]) -> Iterator[list[tuple[int, ...]]]:
    batch, tokens = list[tuple[int, ...]](), 0
    for sequence in sequences:
        if batch and tokens + len(sequence) > PROMPT_TOKENS_PER_BATCH:
            yield batch
            batch, tokens = [], 0
        batch.append(sequence)
        tokens += len(sequence)
    if batch:
        yield batch


def _score(model: Model, hidden: Tensor, positions: list[int], targets: list[int]) -> tuple[Tensor, Tensor]:
    """Each target's log-probability at its position, and whether it is the most likely token there."""
    logprobs, greedy = [], []
    pairs = torch.tensor([positions, targets], device=hidden.device)
    for chunk_positions, target_ids in pairs.split(max(1, LOGITS_PER_CHUNK // model.vocab_size), dim=1):
        logits = check_finite(model.logits(hidden, chunk_positions), model)
        logprobs.append(logits.log_softmax(1).gather(1, target_ids[:, None])[:, 0])
        greedy.append(logits.argmax(1) == target_ids)
    return torch.cat(logprobs).cpu().double(), torch.cat(greedy).cpu()
