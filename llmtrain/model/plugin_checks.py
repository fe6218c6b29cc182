"""Try a model's plug-ins on a shallow copy with random weights, to find out what they compute and what they support."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from llmtrain.kernels.loss import IGNORED
from llmtrain.model.adapters import plugin_modules
from llmtrain.model.attention import DotProductAttention
from llmtrain.model.base import Model
from llmtrain.model.batch import Batch
from llmtrain.model.cache import Cache, modules_with_cache
from llmtrain.model.constructor_values import construct_on_cpu
from llmtrain.model.losses import Outputs, loss_terms
from llmtrain.model.meta import new_model
from llmtrain.model.packing import pack
from llmtrain.model.tensors import stored_tensors
from llmtrain.runtime.seeding import seeded

log = logging.getLogger(__name__)

DOCUMENT_LENGTH = 128
CACHED_STEPS = 3
TOLERANCE = 1e-3  # Of the hidden states' root mean square. Rounding in fp32 is about a hundred times smaller.

_findings: dict[Any, "Findings"] = {}


@dataclass(frozen=True)
class Findings:
    feed_forward_mixes_tokens: bool = False  # It must then be called on one document at a time.
    sees_other_documents: bool = False
    sees_the_future: bool = False
    can_use_cache: bool = True
    mixes_only_by_attention: bool = True  # Context parallelism needs this.
    loss_terms: tuple[str, ...] = ()
    terms_that_are_not_sums: tuple[str, ...] = ()


def apply_findings(model: Model, device: torch.device) -> Findings:
    """Check the model's plug-ins, if it has any, and set how it calls them. The model may be on the meta device."""
    if not (plugins := plugin_modules(model)):
        return Findings()
    key = repr(model.config), str(device), *model.losses, *map(type, plugins.values())
    if key not in _findings:
        with seeded("plug-in checks"), torch.inference_mode(False), torch.no_grad():
            _findings[key] = _examine(_shallow_copy(model).to(device))
    findings = _findings[key]
    _set_mixes_tokens(model, findings.feed_forward_mixes_tokens)
    model.can_use_cache = findings.can_use_cache
    return findings


def _shallow_copy(model: Model) -> Model:
    """It has each kind of layer, at the real width. Noise on the weights opens any gate that starts at zero."""
    config = replace(model.config, dtype=torch.float32, dropout=0.0, attention_dropout=0.0)
    if not config.name:  # A plug-in model may need its depth.
        layers = min(config.layers, max(2, len(config.layer_types or ())))
        config = replace(config, layers=layers, encoder_layers=config.encoder_layers and layers)
    losses = {name: 1.0 for name, loss in model.losses.items() if hasattr(loss, "llmtrain_plugin")}
    copy = construct_on_cpu(lambda: new_model(config, losses), model, "plug-in checks")
    for module in copy.modules():
        getattr(module, "init_buffers", lambda: None)()
    for tensor in stored_tensors(copy).values():
        if tensor.is_floating_point():
            tensor.masked_fill_(tensor.isnan(), 1.0 if tensor.ndim == 1 else 0.0)
    for weight in copy.parameters():
        weight.add_(torch.randn_like(weight), alpha=0.3 if weight.ndim == 1 else weight[0].numel() ** -0.5)
    return copy


def _examine(model: Model) -> Findings:
    length = min(DOCUMENT_LENGTH, model.config.seq_len)
    a, b = torch.randint(model.vocab_size, (2, length)).tolist()
    if _differ(_hidden(model, [a]), _hidden(model, [a])):  # A layer has dropout, or updates a buffer as it goes.
        model.eval()

    def sees_other_documents() -> bool:
        return _differ(_hidden(model, [a, b])[length:], _hidden(model, [b, a])[:length])

    mixes_tokens = sees_other_documents() and _set_mixes_tokens(model, True)
    cut = (length * 2 // 7) | 1  # An odd place, which is inside any chunk of tokens that a layer may pool.
    before, after = (_hidden(model, [tokens], sources=[a])[:cut] for tokens in (a, a[:cut] + b[cut:]))
    terms = _terms(model, a, b, (True, True))
    halves = _terms(model, a, b, (True, False)), _terms(model, a, b, (False, True))
    not_sums = [name for name, term in terms.items() if _differ(term, halves[0][name] + halves[1][name])]
    findings = Findings(
        feed_forward_mixes_tokens=mixes_tokens,
        sees_other_documents=sees_other_documents(),
        sees_the_future=model.config.causal and _differ(before, after),
        loss_terms=tuple(terms),
        terms_that_are_not_sums=tuple(not_sums),
    )
    can_use_cache = _is_the_same_with_cache(model.eval(), a, b)
    only_attention = all(isinstance(module, DotProductAttention) for module in modules_with_cache(model))
    return replace(findings, can_use_cache=can_use_cache, mixes_only_by_attention=can_use_cache and only_attention)


def _set_mixes_tokens(model: Model, mixes_tokens: bool) -> bool:
    """Return whether the model has a feed-forward layer that this affects."""
    layers = [module for module in plugin_modules(model).values() if module.llmtrain_plugin.kind == "feed_forward"]
    layers = [layer for layer in layers if not layer.llmtrain_takes_batch]
    for layer in layers:
        layer.llmtrain_plugin.mixes_tokens = mixes_tokens
    return bool(layers)


def _is_the_same_with_cache(model: Model, a: list[int], b: list[int]) -> bool:
    """Whether decoding two sequences token by token gives the hidden states of a forward pass over all their tokens."""
    if not model.config.causal or len(a) <= CACHED_STEPS + 1:
        return False
    if any(not getattr(module, "llmtrain_takes_batch", True) and _mixes(module) for module in model.modules()):
        return False
    cache = Cache(dict.fromkeys(modules_with_cache(model), len(a)), 2, model.embedding.device)
    lengths = [len(a) - CACHED_STEPS, 1]
    cache.begin_pass([], 2)
    _hidden(model, [a[: lengths[0]], b[:1]], [a, b], cache)
    steps = []
    for step in range(CACHED_STEPS):
        cache.begin_pass([length + step for length in lengths], 0)
        steps.append(_hidden(model, [[a[lengths[0] + step]], [b[1 + step]]], [a, b], cache))
    expected = _hidden(model, [a, b[: 1 + CACHED_STEPS]], [a, b])
    expected = torch.stack([expected[lengths[0] : len(a)], expected[-CACHED_STEPS:]], dim=1)
    if (differs := _differ(torch.stack(steps), expected)) and (own := _with_own_cache(model)):
        log.warning("The cache of %s changes the model's output, so generation will not use any cache.", own)
    return not differs


def _mixes(layer: Any) -> bool:
    return bool(layer.llmtrain_plugin.kind == "mixer" or layer.llmtrain_plugin.mixes_tokens)


def _with_own_cache(model: Model) -> str:
    classes = {type(module) for module in modules_with_cache(model) if not isinstance(module, DotProductAttention)}
    return " and ".join(sorted(each.__name__ for each in classes))


def _batch(model: Model, sequences: list[list[int]], sources: list[list[int]], cache: Cache | None = None) -> Batch:
    return pack(sequences, sources if model.config.objective == "span" else (), cache).to(model.embedding.device)


def _hidden(
    model: Model, sequences: list[list[int]], sources: list[list[int]] | None = None, cache: Cache | None = None
) -> Tensor:
    return model.hidden_states(_batch(model, sequences, sources or sequences, cache))


def _terms(model: Model, a: list[int], b: list[int], counted: tuple[bool, bool]) -> Mapping[str, Tensor]:
    """The loss terms of a batch of two documents, of which those that are not `counted` are padding."""
    batch = _batch(model, [a, b], [a, b])
    mask = torch.tensor(counted, device=batch.tokens.device).repeat_interleave(len(a))
    batch = replace(batch, targets=batch.tokens.where(mask, IGNORED))
    if source := getattr(batch, "source", None):
        batch = replace(batch, source=replace(source, padding=~mask))  # type: ignore[call-arg]
    return loss_terms(Outputs(model, batch, model.hidden_states(batch)), model.losses)


def _differ(found: Tensor, expected: Tensor) -> bool:
    return bool((found - expected).abs().max() > TOLERANCE * expected.square().mean().sqrt())
