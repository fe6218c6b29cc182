"""Test a model's plug-ins before use, on a copy with random weights: causality, document masking and caching."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from llmtrain.errors import UserError
from llmtrain.kernels.loss import IGNORED
from llmtrain.model.attention import DotProductAttention
from llmtrain.model.base import Model
from llmtrain.model.batch import Batch
from llmtrain.model.cache import Cache, modules_with_cache
from llmtrain.model.construction import construct_on_cpu
from llmtrain.model.losses import Outputs, loss_terms
from llmtrain.model.meta import new_model
from llmtrain.model.packing import Sequences, pack
from llmtrain.model.plugins import is_built_in
from llmtrain.model.tensors import buffers_and_attributes, buffers_moved_to
from llmtrain.model.token_shift import TokenShift
from llmtrain.model.wrappers import is_called_per_document, plugin_modules
from llmtrain.runtime.seeding import seeded

DOCUMENT_LENGTH = 128
CACHED_STEPS = 3
MAX_PARAMETERS = 10**8  # If the blocks have more parameters than this, the copy has fewer blocks.
TOLERANCE = 1e-3  # Relative to the hidden states' root mean square.
HOW_TO_SKIP = "If that is intended, set model.check_plugins=false."


@contextmanager
def trial(model: Model, device: torch.device) -> Iterator["Trial | None"]:
    """Yield a `Trial` for a model on the meta device, or None if it has no plug-ins or the checks are off.

    Also record on `model` whether it can use the cache, and whether its feed-forward layers run per document.
    """
    if not (plugin_modules(model) and model.config.check_plugins):
        model.can_use_cache = all(name.startswith("losses.") for name in plugin_modules(model))
        yield None
        return
    exact_convolutions = torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
    try:
        with seeded("trial", device), torch.inference_mode(False), torch.no_grad(), exact_convolutions:
            checks = Trial(model, device)
            _set_mixes_tokens(model, checks.feed_forward_mixes_tokens)
            model.can_use_cache = checks.cache_gives_same_output()
            yield checks
    except UserError:
        raise
    except Exception as error:
        error.add_note(
            "This happened while llmtrain tested the plug-ins. A layer's input is [tokens, dim], with no batch "
            "dimension. The test runs in fp32: if your layer cannot, set model.check_plugins=false."
        )
        raise


def adapt_to_plugins(model: Model, device: torch.device) -> None:
    """Configure how a trained model calls its plug-ins, without the checks that can refuse a training run.

    Entering `trial` is enough: it records the configuration on `model`.
    """
    with trial(model, device):
        pass


class Trial:
    """An fp32 copy of a model with perturbed weights, and the checks that run on it."""

    def __init__(self, model: Model, device: torch.device) -> None:
        self.original, self.device = model, device
        self.model = self._copy("trial")
        _perturb(self.model)
        with buffers_moved_to(self.model, device):
            self.model.to(device)
        for module in self.model.modules():
            module.training = not isinstance(module, nn.Dropout)
        self.length = min(DOCUMENT_LENGTH, model.config.seq_len)
        # Three random documents.
        self.a, self.b, self.c = torch.randint(model.vocab_size, (3, self.length)).tolist()
        self.changed_buffers: set[str] = set()  # The names of the buffers that a forward pass updates.
        # If documents affect each other, call the plug-in feed-forward layers on one document at a time.
        self.feed_forward_mixes_tokens = self.sees_other_documents() and _set_mixes_tokens(self.model, True)

    def sees_other_documents(self) -> bool:
        a, b, c, length = self.a, self.b, self.c, self.length
        both = self._hidden([a, b])
        if _differ(both[:length], self._hidden([a, c])[:length]) or _differ(
            both[length:], self._hidden([c, b])[length:]
        ):
            return True
        # A document's position in the batch must not matter either. A stochastic model cannot be checked for this.
        is_random = _differ(both, self._hidden([a, b], seed="another"))
        return not is_random and _differ(both[length:], self._hidden([b, a])[:length])

    def sees_later_tokens(self) -> bool:
        cut = (self.length * 2 // 7) | 1  # An odd position, so it lies inside any chunk of tokens that a layer pools.
        before, after = (self._hidden([each], [self.a])[:cut] for each in (self.a, self.a[:cut] + self.b[cut:]))
        return self.model.config.causal and _differ(before, after)

    def cache_gives_same_output(self) -> bool:
        """Whether decoding two sequences token by token gives the hidden states of one pass over all their tokens."""
        a, b, model, prompt = self.a, self.b, self.model, self.length - CACHED_STEPS
        if not model.config.causal or prompt < 2 or any(map(is_called_per_document, _layers(model))):
            return False
        cache, steps = Cache(dict.fromkeys(modules_with_cache(model), self.length), 2, self.device), []
        with _in_eval_mode(model):
            cache.begin_forward([], 2)
            self._hidden([a[:prompt], b[:1]], [a, b], cache)
            for step in range(CACHED_STEPS):
                cache.begin_forward([prompt + step, 1 + step], 0)
                steps.append(self._hidden([[a[prompt + step]], [b[1 + step]]], [a, b], cache))
            expected = self._hidden([a, b[: 1 + CACHED_STEPS]], [a, b])
        return not _differ(
            torch.stack(steps), torch.stack([expected[prompt : len(a)], expected[-CACHED_STEPS:]], dim=1)
        )

    @cached_property
    def classes_with_own_cache(self) -> list[str]:
        modules = (
            module
            for module in modules_with_cache(self.model)
            if not isinstance(module, DotProductAttention | TokenShift)
        )
        return sorted({type(module).__name__ for module in modules})

    def loss_terms(self) -> dict[str, bool]:
        """Map each loss term's name to whether it is a sum over tokens, and so additive over two halves of a batch."""
        both, first, second = (self._terms(is_counted) for is_counted in ((True, True), (True, False), (False, True)))
        return {name: not _differ(first[name] + second[name], term) for name, term in both.items()}

    def unsaved_random_tensors(self) -> list[str]:
        """Non-persistent buffers and tensor attributes that depend on the seed. A resume could not recreate them."""
        if not _unsaved_tensors(self.model):
            return []
        first, second = (_unsaved_tensors(self._copy(seed)) for seed in ("first", "second"))
        return [name for name, tensor in first.items() if not tensor.nan_to_num().equal(second[name].nan_to_num())]

    def _copy(self, seed: str) -> Model:
        model = self.original
        config = replace(model.config, dtype=torch.float32, dropout=0.0, attention_dropout=0.0)
        if not config.name:  # A plug-in model may work only at its own depth, so it keeps all its blocks.
            per_block = sum(weight.numel() for weight in model.blocks.parameters()) // config.layers
            layers = min(config.layers, max(2, len(config.layer_types or ()), MAX_PARAMETERS // per_block))
            config = replace(config, layers=layers, encoder_layers=config.encoder_layers and layers)
        losses = {name: 1.0 for name, loss in model.losses.items() if hasattr(loss, "llmtrain_plugin")}
        copy: Model = construct_on_cpu(lambda: new_model(config, losses), seed)
        return copy

    def _batch(self, sequences: Sequences, sources: Sequences = (), cache: Cache | None = None) -> Batch:
        return pack(sequences, (sources or sequences) if self.model.config.objective == "span" else (), cache).to(
            self.device
        )

    def _hidden(
        self, sequences: Sequences, sources: Sequences = (), cache: Cache | None = None, seed: str = ""
    ) -> Tensor:
        with self._repeatable(seed):
            hidden = self.model.hidden_states(self.model.prepare(self._batch(sequences, sources, cache)))
        if not hidden.isfinite().all():
            raise UserError("With noise on its initial weights, the model gives NaN or infinity. Check its plug-ins.")
        return hidden

    def _terms(self, is_counted: tuple[bool, bool]) -> Mapping[str, Tensor]:
        """The loss terms of a batch of two documents. A document is treated as padding if `is_counted` is false."""
        batch = self._batch([self.a, self.b])
        mask = torch.tensor(is_counted, device=self.device).repeat_interleave(self.length)
        batch = replace(batch, targets=batch.tokens.where(mask, IGNORED))
        if source := getattr(batch, "source", None):
            batch = replace(batch, source=replace(source, padding=~mask))  # type: ignore[call-arg]
        with self._repeatable(""):
            batch = self.model.prepare(batch)
            return loss_terms(Outputs(self.model, batch, self.model.hidden_states(batch)), self.model.losses)

    @contextmanager
    def _repeatable(self, seed: str) -> Iterator[None]:
        """Seed the RNGs, and restore the buffers afterwards, so that forward passes are repeatable."""
        before = {name: buffer.clone() for name, buffer in self.model.named_buffers()}
        with seeded(seed, self.device):
            yield
        for name, buffer in self.model.named_buffers():
            if name in before and not buffer.equal(before[name]):
                owner, _, buffer_name = name.rpartition(".")
                setattr(self.model.get_submodule(owner), buffer_name, before[name])
                self.changed_buffers.add(name)


def _perturb(model: Model) -> None:
    """Add noise to the weights, so that zero-initialised layers and gates affect the output.

    Non-zero weights keep their signs, in case a layer relies on them.
    """
    for weight in model.parameters():
        noise = torch.randn_like(weight) * (0.3 if weight.ndim == 1 else weight[0].numel() ** -0.5)
        is_unset = (weight == 0) | weight.isnan()
        weight.copy_(noise.where(is_unset, weight * (1 - 0.2 * torch.rand_like(weight))))


def _layers(model: Model) -> list[Any]:
    return [each for each in plugin_modules(model).values() if each.llmtrain_plugin.kind in ("mixer", "feed_forward")]


def _set_mixes_tokens(model: Model, mixes_tokens: bool) -> bool:
    """Set `mixes_tokens` on the plug-in feed-forward layers that take no batch. Return whether there are any."""
    layers = [each for each in _layers(model) if each.llmtrain_plugin.kind != "mixer" and not each.llmtrain_takes_batch]
    for layer in layers:
        layer.llmtrain_plugin.mixes_tokens = mixes_tokens
    return bool(layers)


def _unsaved_tensors(model: Model) -> dict[str, Tensor]:
    return {
        f"{type(module).__name__}.{name}": tensor
        for module, name, tensor in buffers_and_attributes(model)
        if not is_built_in(type(module))  # A built-in module fills its own in `init_buffers`.
        # Hooks such as weight norm keep `weight` as an attribute, and recompute it in each forward pass.
        if name in module._non_persistent_buffers_set or (name in vars(module) and not module._forward_pre_hooks)
    }


@contextmanager
def _in_eval_mode(model: Model) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    yield
    for module, training in modes.items():
        module.training = training


def _differ(actual: Tensor, expected: Tensor) -> bool:
    return not (actual - expected).abs().max() <= TOLERANCE * expected.square().mean().sqrt()
