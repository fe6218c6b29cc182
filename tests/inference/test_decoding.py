import pytest
import torch

from llmtrain.data.rows import Row
from llmtrain.errors import UserError
from llmtrain.inference import Sampling, decoding
from llmtrain.model.packing import pack
from llmtrain.objectives import causal_batch
from tests.inference.models import PROMPTS, VARIANTS, random_model

LENGTHS = [3, 55, 1, 20, 40, 9, 14]  # Two exceed the context of 32.


def ids(model, prompts=PROMPTS, max_tokens=LENGTHS, **options):
    return [each.ids for each in model.complete(prompts, max_tokens=max_tokens, **options)]


def uncached_logits(model, generation):
    return model.transformer(
        pack([generation.context_tokens()], sources=[generation.source] if generation.source else []), slice(-1, None)
    )


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("temperature", [0, 1])
def test_cached_batched_and_uncached_agree(variant, temperature):
    model = random_model(*VARIANTS[variant])
    generations = model._start_all(PROMPTS, LENGTHS)
    for generation in generations:
        while not generation.done:
            generation.append(
                Sampling(temperature).sample(uncached_logits(model, generation), [generation.next_rng_key])[0]
            )
    uncached = [generation.output for generation in generations]
    assert max(map(len, uncached)) > (10 if variant == "span" else 32)
    assert len({token for each in uncached for token in each}) > 10
    for batch_size in (1, 3, 64):
        assert ids(model, temperature=temperature, batch_size=batch_size) == uncached
    assert ids(model, temperature=temperature, batch_size=3, use_cache=False) == uncached


@pytest.mark.parametrize("variant", VARIANTS)
def test_cached_logits_equal_uncached_logits(variant):
    model = random_model(*VARIANTS[variant])
    first, second = generations = model._start_all(["To be or not", "O"], [12, 12])
    cache, _ = decoding.make_cache(model.transformer, generations, 2)
    steps = [([], [first]), ([first], []), ([first], [second]), *[(generations, [])] * 6]
    for step, (running, new) in enumerate(steps):
        for generation, found in zip(
            running + new, decoding.next_logits(model.transformer, running, new, cache), strict=True
        ):
            torch.testing.assert_close(found, uncached_logits(model, generation)[0], atol=2e-5, rtol=0)
            generation.append(100 + step)


def test_greedy_text_is_what_the_training_batch_predicts():
    model = random_model()
    (output,) = ids(model, [""], 20, temperature=0)
    row = Row(torch.tensor(output).int().numpy(), torch.tensor([len(output)]).int().numpy(), None)
    logits = model.transformer(causal_batch([row], 1, len(output), model.tokenizer.bos_id), slice(None))
    assert logits.argmax(-1).tolist() == output


def test_a_sample_depends_on_the_seed_and_not_on_the_other_prompts():
    model = random_model()
    alone = ids(model, ["my lord"], 20)[0]
    _, first, again = ids(model, ["O", "my lord", "my lord"], 20)
    assert first == alone
    assert again != alone != ids(model, ["my lord"], 20, seed=1)[0]


def record_input_sizes(module):
    sizes = []
    module.register_forward_pre_hook(lambda _, arguments: sizes.append(len(arguments[0])))
    return sizes


def test_a_finished_sequence_frees_its_slot_for_the_next():
    model = random_model()
    sizes = record_input_sizes(model.transformer.blocks["0"])
    assert list(map(len, ids(model, [""] * 5, [12, 3, 3, 3, 3], temperature=0, batch_size=2))) == [12, 3, 3, 3, 3]
    assert sizes == [2] * 12


def test_the_encoder_and_its_keys_are_computed_once():
    model = random_model(*VARIANTS["span"])
    encoded, projected = map(
        record_input_sizes, (model.transformer.encoder["0"], model.transformer.blocks["0"].cross_attention.kv)
    )
    assert len(ids(model, ["To <mask> or"], 8, temperature=0)[0]) == 8
    assert len(encoded) == 1 and projected == encoded + [0] * 7


def test_the_cache_is_bounded_by_the_window_and_by_memory(monkeypatch):
    model = random_model(*VARIANTS["window"])
    monkeypatch.setattr(decoding, "free_memory_bytes", lambda _: 2 * 3 * (2 * 2 * (5 + 32) * 8 * 4))
    cache, _ = decoding.make_cache(model.transformer, model._start_all(PROMPTS, LENGTHS), 64)
    assert [tuple(tensor.shape) for tensor in cache.tensors.values()] == [(3, 2, 2, 5, 8), (3, 2, 2, 32, 8)]


def test_an_end_token_ends_the_text(monkeypatch):
    model = random_model()
    (full,) = ids(model, ["O"], 10, temperature=0)
    monkeypatch.setattr(model.tokenizer, "stop_ids", (full[4],))
    (cut,) = model.complete("O", max_tokens=10, temperature=0)
    assert (cut.ids, cut.finish) == (full[: full.index(full[4])], "end")


def test_an_overflow_is_an_error_and_not_text():
    model = random_model(dtype=torch.float16)
    model.transformer.blocks["0"].feed_forward.down.weight.mul_(6e4)
    with pytest.raises(UserError, match="overflows in fp16"):
        model.generate("O")


@pytest.mark.parametrize("variant", ["gpt2", "span"])
def test_the_number_of_threads_changes_nothing(variant, monkeypatch):
    model = random_model(*VARIANTS[variant])
    expected = ids(model)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 12)
    assert ids(model) == expected
