import pytest
import torch

from llmtrain.data.rows import Row
from llmtrain.errors import UserError
from llmtrain.inference import Sampling, cache, decoding
from llmtrain.model.packing import pack
from llmtrain.objectives import causal_batch
from tests.helpers import CPU
from tests.inference.models import PROMPTS, VARIANTS, random_model

LENGTHS = [3, 55, 1, 20, 40, 9, 14]  # Two outgrow the context of 32.


def ids(model, prompts=PROMPTS, max_tokens=LENGTHS, **options):
    return [each.ids for each in model.complete(prompts, max_tokens=max_tokens, **options)]


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("temperature", [0, 1])
def test_cached_batched_and_uncached_agree(variant, temperature):
    model = random_model(*VARIANTS[variant])
    drafts = model._drafts(PROMPTS, LENGTHS)
    for draft in drafts:
        decoding.write_uncached(model.transformer, draft, Sampling(temperature), CPU.device)
    uncached = [draft.written for draft in drafts]
    assert max(map(len, uncached)) > (10 if variant == "span" else 32)
    assert len({token for each in uncached for token in each}) > 10
    for batch_size in (1, 3, 64):
        assert ids(model, temperature=temperature, batch_size=batch_size) == uncached
    assert ids(model, temperature=temperature, batch_size=3, use_cache=False) == uncached


@pytest.mark.parametrize("variant", VARIANTS)
def test_cached_logits_are_those_of_a_whole_pass(variant):
    model = random_model(*VARIANTS[variant])
    first, second = drafts = model._drafts(["To be or not", "O"], [12, 12])
    held, _ = cache.make_cache(model.transformer, drafts, 2)
    passes = [([], [first]), ([first], []), ([first], [second]), *[(drafts, [])] * 6]
    for step, (running, fresh) in enumerate(passes):
        for draft, found in zip(
            running + fresh, cache.next_logits(model.transformer, running, fresh, held), strict=True
        ):
            whole = pack([draft.recent()], sources=[draft.source] if draft.source else [])
            torch.testing.assert_close(found, model.transformer(whole, slice(-1, None))[0], atol=2e-5, rtol=0)
            draft.add(100 + step)


def test_greedy_text_is_what_the_training_batch_predicts():
    model = random_model()
    (written,) = ids(model, [""], 20, temperature=0)
    row = Row(torch.tensor(written).int().numpy(), torch.tensor([len(written)]).int().numpy(), None)
    logits = model.transformer(causal_batch([row], 1, len(written), model.tokenizer.bos_id), slice(None))
    assert logits.argmax(-1).tolist() == written


def test_a_sample_depends_on_the_seed_and_not_on_its_company():
    model = random_model()
    alone = ids(model, ["my lord"], 20)[0]
    _, first, again = ids(model, ["O", "my lord", "my lord"], 20)
    assert first == alone
    assert again != alone != ids(model, ["my lord"], 20, seed=1)[0]


def passes_of(module):
    sizes = []
    module.register_forward_pre_hook(lambda _, arguments: sizes.append(len(arguments[0])))
    return sizes


def test_a_finished_draft_hands_its_slot_to_the_next():
    model = random_model()
    sizes = passes_of(model.transformer.blocks["0"])
    assert list(map(len, ids(model, [""] * 5, [12, 3, 3, 3, 3], temperature=0, batch_size=2))) == [12, 3, 3, 3, 3]
    assert sizes == [2] * 12


def test_the_encoder_and_its_keys_are_computed_once():
    model = random_model(*VARIANTS["span"])
    encoded, projected = map(
        passes_of, (model.transformer.encoder["0"], model.transformer.blocks["0"].cross_attention.kv)
    )
    assert len(ids(model, ["To <mask> or"], 8, temperature=0)[0]) == 8
    assert len(encoded) == 1 and projected == encoded + [0] * 7


def test_the_cache_is_bounded_by_the_window_and_by_memory(monkeypatch):
    model = random_model(*VARIANTS["window"])
    monkeypatch.setattr(cache, "free_memory_bytes", lambda _: 2 * 3 * (2 * 2 * (5 + 32) * 8 * 4))
    held, _ = cache.make_cache(model.transformer, model._drafts(PROMPTS, LENGTHS), 64)
    assert [tuple(store.shape) for store in held.tensors.values()] == [(3, 2, 2, 5, 8), (3, 2, 2, 32, 8)]


def test_an_end_token_ends_the_text(monkeypatch):
    model = random_model()
    (whole,) = ids(model, ["O"], 10, temperature=0)
    monkeypatch.setattr(model.tokenizer, "stop_ids", (whole[4],))
    (cut,) = model.complete("O", max_tokens=10, temperature=0)
    assert (cut.ids, cut.finish) == (whole[: whole.index(whole[4])], "end")


def test_an_overflow_is_an_error_and_not_text():
    model = random_model(dtype=torch.float16)
    model.transformer.blocks["0"].feed_forward.down.weight.mul_(6e4)
    with pytest.raises(UserError, match="fp16 has too little range"):
        model.generate("O")


@pytest.mark.parametrize("variant", ["gpt2", "span"])
def test_the_number_of_threads_changes_nothing(variant, monkeypatch):
    model = random_model(*VARIANTS[variant])
    wanted = ids(model)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 12)
    assert ids(model) == wanted
