"""`llmtrain.load`, and the model that it returns."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, overload

import torch
import xxhash
from torch import Tensor

from llmtrain.checkpoint.models import StoredModel, open_model
from llmtrain.config.plugins import import_plugins
from llmtrain.errors import UserError
from llmtrain.inference.attention_maps import AttentionMaps, attention_maps
from llmtrain.inference.decoding import Generation
from llmtrain.inference.likelihood import LogLikelihood, log_likelihoods, make_request
from llmtrain.inference.sampling import Sampling
from llmtrain.inference.tasks import TASKS
from llmtrain.inference.tokens import MASK, Ids, as_ids, encode, token_label
from llmtrain.inference.weights import build_model, tensor_bytes
from llmtrain.model import Model
from llmtrain.model.packing import pack
from llmtrain.runtime.device import claim_device, compute_dtype

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
MAX_TOKENS = 128
BATCH_SIZE = 64
ATTENTION_MAP_TOKENS = 64


class BadPrompt(UserError):
    def __init__(self, index: int, count: int, problem: str) -> None:
        super().__init__(f"Prompt {index + 1} {problem}" if count > 1 else f"The prompt {problem}")
        self.index, self.problem = index, problem


@dataclass(frozen=True)
class Completion:
    prompt: str
    text: str  # The continuation, or the prompt with its masks filled.
    ids: list[int]  # The generated tokens.
    finish: Literal["end", "length"]


class LanguageModel:
    """A model and its tokenizer. Not thread-safe. The `**sampling` options are the fields of `Sampling`."""

    def __init__(self, stored: StoredModel, transformer: Model) -> None:
        self.transformer, self.tokenizer, self.config = transformer, stored.tokenizer, stored.config
        self.context, self.step = stored.seq_len, stored.step
        self.task = TASKS[self.config.objective](transformer, self.tokenizer, self.context)

    @property
    def weight_bytes(self) -> int:
        return sum(map(tensor_bytes, self.transformer.parameters()))

    def encode(self, text: str) -> list[int]:
        """The token ids of a text, preceded by BOS if the tokenizer adds one to prompts."""
        try:
            return [*self.tokenizer.prefix_ids, *encode(self.tokenizer, text)]
        except UserError as error:
            raise UserError(f"The text {error}") from None

    def __call__(self, ids: Ids, *, encoder_ids: Ids | None = None) -> Tensor:
        """Return fp32 logits: [length, vocab] for [length] ids, or [batch, length, vocab] for [batch, length] ids.

        For an encoder-decoder, `ids` is the decoder's input and `encoder_ids` is the encoder's input.
        """
        if self.config.objective == "span" and encoder_ids is None:
            raise UserError("An encoder-decoder also needs its encoder's input: call `model(ids, encoder_ids=...)`.")
        if self.config.objective != "span" and encoder_ids is not None:
            raise UserError("Only an encoder-decoder takes encoder_ids. Call `model(ids)`.")
        inputs = self._checked_ids("The input", ids)
        rows = torch.atleast_2d(inputs).tolist()
        sources = (
            [] if encoder_ids is None else torch.atleast_2d(self._checked_ids("encoder_ids", encoder_ids)).tolist()
        )
        if sources and len(sources) != len(rows):
            raise UserError(f"The input has a batch size of {len(rows)}, and encoder_ids of {len(sources)}.")
        logits: Tensor = self.transformer(
            pack(rows, sources=sources).to(self.transformer.embedding.device), slice(None)
        )
        return logits.reshape(*inputs.shape, -1)

    def log_likelihood(self, context: str | Ids, continuation: str | Ids) -> LogLikelihood:
        """Score a continuation, given its context. Each is text or token ids."""
        return self.log_likelihoods([(context, continuation)])[0]

    def log_likelihoods(self, pairs: Iterable[tuple[str | Ids, str | Ids]]) -> list[LogLikelihood]:
        """Score many (context, continuation) pairs in batches. All pairs are validated before any is scored."""
        if self.config.objective != "causal":
            raise UserError(
                f"A log-likelihood needs a model that predicts the next token, and this one has "
                f"model.objective={self.config.objective}. Call the model on token ids to get its logits."
            )
        requests = []
        for number, pair in enumerate(pairs, 1):
            try:
                requests.append(make_request(pair, self.tokenizer, self.context))
            except UserError as error:
                raise UserError(f"Pair {number} {error}") from None
        return log_likelihoods(self.transformer, requests)

    @overload
    def generate(self, prompts: str = "", **options: Any) -> str: ...
    @overload
    def generate(self, prompts: list[str], **options: Any) -> list[str]: ...
    def generate(self, prompts: str | Sequence[str] = "", **options: Any) -> str | list[str]:
        """The text for one prompt, or for each of several. The options are those of `complete`."""
        texts = [completion.text for completion in self.complete(prompts, **options)]
        return texts[0] if isinstance(prompts, str) else texts

    def complete(
        self,
        prompts: str | Sequence[str],
        *,
        max_tokens: int | Sequence[int] = MAX_TOKENS,
        batch_size: int = BATCH_SIZE,
        use_cache: bool = True,
        **sampling: Any,
    ) -> Iterator[Completion]:
        """Yield a `Completion` for each prompt, in order, as soon as it is ready."""
        prompts = [prompts] if isinstance(prompts, str) else list(prompts)
        if batch_size < 1:
            raise UserError(f"The batch size must be at least 1, not {batch_size}.")
        limits = max_tokens if isinstance(max_tokens, Sequence) else [max_tokens] * len(prompts)
        generations = self._start_all(prompts, limits)
        if not generations:
            return
        pending = deque(zip(prompts, generations, strict=True))
        for _ in self.task.run(generations, Sampling.from_options(sampling), batch_size, use_cache):
            while pending and pending[0][1].done:
                prompt, generation = pending.popleft()
                finish: Literal["end", "length"] = "end" if generation.stopped else "length"
                yield Completion(prompt, self.task.text(generation, prompt), generation.output, finish)

    def stream(
        self, prompt: str = "", *, max_tokens: int = MAX_TOKENS, use_cache: bool = True, **sampling: Any
    ) -> Iterator[str]:
        """Yield the text of `generate` in chunks. The bytes of an incomplete character are held back."""
        (generation,) = self._start_all([prompt], [max_tokens])
        chars_yielded = 0
        for _ in self.task.run([generation], Sampling.from_options(sampling), 1, use_cache):
            if generation.done or self.continues(prompt):
                text = self.task.text(generation, prompt)
                if chunk := (text if generation.done else text.rstrip("\N{REPLACEMENT CHARACTER}"))[chars_yielded:]:
                    chars_yielded += len(chunk)
                    yield chunk

    def continues(self, prompt: str) -> bool:
        """Whether the output for `prompt` is a continuation. Otherwise it is the prompt with its masks filled."""
        return self.config.objective == "causal" or MASK not in prompt

    def attention(self, prompt: str) -> list[AttentionMaps]:
        """Attention weights for the start of the prompt. For an encoder-decoder, also for its greedy output."""
        limit = min(ATTENTION_MAP_TOKENS, self.context)
        if self.config.objective == "masked" and MASK not in prompt:
            prompt += MASK
        try:
            generation = self.task.start(prompt, limit // 4 + 1)
        except UserError as error:
            raise BadPrompt(0, 1, str(error)) from None
        generation.prompt, generation.source = generation.prompt[:limit], generation.source[:limit]
        if generation.source:
            deque(self.task.run([generation], Sampling(temperature=0), 1), maxlen=0)
        label = partial(token_label, self.tokenizer)
        return attention_maps(self.transformer, generation.context_tokens(), generation.source, label)

    def _checked_ids(self, name: str, ids: Ids) -> Tensor:
        try:
            tensor = as_ids(ids, self.transformer.vocab_size)
        except UserError as error:
            raise UserError(f"{name} {error}") from None
        if tensor.dim() not in (1, 2) or not tensor.numel():
            raise UserError(f"{name} must be [length] or [batch, length] and not empty, but is {list(tensor.shape)}.")
        if (length := tensor.size(-1)) > self.context:
            raise UserError(
                f"{name} has {length:,} tokens, and the model's context length is {self.context:,}. Shorten it."
            )
        return tensor

    def _start_all(self, prompts: Sequence[str], max_tokens: Sequence[int]) -> list[Generation]:
        """Validate and tokenize all prompts, so that a bad prompt is reported before generation starts."""
        if len(max_tokens) != len(prompts):
            raise UserError(f"There are {len(prompts)} prompts, and {len(max_tokens)} values of max_tokens.")
        generations, seen = list[Generation](), Counter[str]()
        for prompt, limit in zip(prompts, max_tokens, strict=True):
            if not isinstance(limit, Integral) or limit < 1:
                raise UserError(f"max_tokens must be a whole number, at least 1, not {limit!r}.")
            try:
                generation = self._start(prompt, limit)
            except UserError as error:
                raise BadPrompt(len(generations), len(prompts), str(error)) from None
            # The key ignores the prompt's position in the list, but differs for each repeat of the same prompt.
            generation.rng_key = f"{xxhash.xxh3_64_hexdigest(prompt.encode())} {seen[prompt]}"
            seen[prompt] += 1
            generations.append(generation)
        return generations

    def _start(self, prompt: object, max_tokens: int) -> Generation:
        if not isinstance(prompt, str):
            raise UserError(f"must be text, not {type(prompt).__name__}.")
        generation = self.task.start(prompt, max_tokens)
        if (length := len(generation.source or generation.prompt)) > self.context:
            raise UserError(f"has {length:,} tokens, and the model's context is {self.context:,}. Shorten it.")
        return generation


def load(
    model: str | Path,
    *,
    dtype: str = "auto",
    int8: bool = False,
    device: str | torch.device | None = None,
    plugins: str | Path | Sequence[str | Path] = (),
) -> LanguageModel:
    """Load a model from a run folder, a checkpoint, a Hugging Face folder or a Hub name.

    By default, a GPU is used if there is one. `plugins` are Python files or modules to import first. The plug-ins that
    a model was trained with are never imported automatically.
    """
    if dtype != "auto" and dtype not in DTYPES:
        raise UserError(f"dtype must be auto or one of {', '.join(DTYPES)}, not {dtype!r}.")
    if int8 and dtype == "fp16":
        raise UserError("An INT8 matmul overflows in fp16, because its scales are applied last. Use bf16 or fp32.")
    try:
        target = claim_device() if device is None else torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:  # torch asserts if it was built without that device type.
        raise UserError(f"There is no device {device!r} here: {error}") from None
    import_plugins([str(plugin) for plugin in ([plugins] if isinstance(plugins, str | Path) else plugins)], "plugins")
    stored = open_model(model)
    return LanguageModel(stored, build_model(stored, DTYPES.get(dtype) or compute_dtype("auto", target), int8, target))
