import pytest
import torch

import llmtrain
from llmtrain.config.plugins import import_plugins
from llmtrain.errors import UserError
from llmtrain.inference import Sampling
from llmtrain.inference.tokens import encode
from llmtrain.model.packing import pack
from tests.helpers import ROOT
from tests.inference.models import RELEASED_RUN, VARIANTS, random_model, tokenizer


def force_tokens(monkeypatch, tokens):
    """Make the model generate these tokens."""
    left = iter(tokens)
    monkeypatch.setattr(Sampling, "sample", lambda self, logits, names: [next(left) for _ in names])


def continuation_ids(prompt, text):
    return encode(tokenizer(), prompt + text)[len(encode(tokenizer(), prompt)) :]


def test_a_released_run_generates():
    model = llmtrain.load(RELEASED_RUN)
    text = model.generate("To", max_tokens=30)
    assert text and model.step == 4
    assert "".join(model.stream("To", max_tokens=30)) == text == model.generate(["O", "To"], max_tokens=30)[1]
    assert model.generate([]) == []
    with pytest.raises(UserError, match="no device 'gpu'"):
        llmtrain.load(RELEASED_RUN, device="gpu")


def test_streaming_keeps_the_first_space_and_never_splits_a_character(monkeypatch):
    tokens = continuation_ids("To", " be 🎭 日本")
    force_tokens(monkeypatch, tokens)
    chunks = list(random_model().stream("To", max_tokens=len(tokens)))
    assert "".join(chunks) == " be 🎭 日本" and {"🎭", "日", "本"} <= set(chunks)


def test_a_span_model_fills_masks_or_continues(monkeypatch):
    model, first = random_model(*VARIANTS["span"]), tokenizer().vocab_size
    force_tokens(
        monkeypatch, [*continuation_ids("To", " be"), first + 1, *continuation_ids("To", " not so"), first + 2]
    )
    assert model.generate("To <mask>, or <mask>.") == "To be, or not so."
    force_tokens(monkeypatch, continuation_ids("To", " be"))
    assert model.generate("To <mask>, or <mask>.", max_tokens=len(continuation_ids("To", " be"))) == "To be, or <mask>."
    force_tokens(monkeypatch, [*continuation_ids("To", " be"), first + 1])
    assert model.generate("To") == " be"
    with pytest.raises(UserError, match="4 masks, and this model can fill at most 3"):
        model.generate("<mask>" * 4)


def test_a_masked_model_fills_each_mask_with_the_most_likely_token():
    model, mask = random_model("model.objective=masked"), tokenizer().vocab_size
    tokens = [*encode(tokenizer(), "To"), mask, *continuation_ids("To", ", or"), mask, tokenizer().eos_id]
    best = model.transformer(pack([tokens]), slice(None))[:, :mask].argmax(-1).tolist()
    expected = tokenizer().decode(guess if token == mask else token for token, guess in zip(tokens, best, strict=True))
    assert model.generate(["<mask> lord", "To <mask>, or <mask>"], temperature=0)[1] == expected
    assert list(model.stream("To <mask>, or <mask>", temperature=0)) == [expected]
    with pytest.raises(UserError, match=r"cannot continue a text\. Put <mask>"):
        model.generate("To be")


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        (["a", "x" * 40], {}, r"Prompt 2 has 4\d tokens, and the model's context is 32"),
        ("caf\udce9", {}, "not valid UTF-8"),
        ([1, 2], {}, "Prompt 1 must be text, not int"),
        ("a", {"max_new_tokens": 2}, "no option max_new_tokens. The options are max_tokens"),
        ("a", {"top_k": "many"}, "top_k"),
        ("a", {"max_tokens": 2.5}, "a whole number"),
        ("a", {"max_tokens": 0}, "at least 1"),
        ("a", {"batch_size": 0}, "at least 1"),
        (["a"], {"max_tokens": [1, 2]}, "1 prompts, and 2 values"),
    ],
)
def test_bad_requests_are_refused(prompts, options, message):
    with pytest.raises(UserError, match=message):
        random_model().generate(prompts, **options)


@pytest.mark.parametrize("variant", ["default", "gpt2", "experts", "span"])
@pytest.mark.parametrize(
    "kind",
    [{"dtype": torch.bfloat16}, {"dtype": torch.float16}, {"int8": True}, {"int8": True, "dtype": torch.bfloat16}],
)
def test_lower_precision_gives_nearly_the_same_logits(variant, kind):
    exact, small = random_model(*VARIANTS[variant]), random_model(*VARIANTS[variant], **kind)
    batch = pack([range(10, 40)], sources=[range(50, 60)] * (variant == "span"))
    expected, found = (model.transformer(batch, slice(None)) for model in (exact, small))
    assert 0 < ((found - expected).norm(dim=1) / expected.norm(dim=1)).median() < 0.06
    assert small.weight_bytes <= (0.34 if "int8" in kind else 0.5) * exact.weight_bytes
    assert all(each.ids for each in small.complete(["To be", "O"], max_tokens=4))


@pytest.mark.parametrize("variant", [*VARIANTS, "masked"])
def test_attention_maps_are_what_the_model_uses(variant):
    model = random_model(*VARIANTS.get(variant, ["model.objective=masked"]))
    outputs = []
    model.transformer.norm.register_forward_hook(lambda *call: outputs.append(call[-1]))
    maps = model.attention("To be <mask> not")
    kinds = ["encoder", "decoder", "cross-attention"] if variant == "span" else ["self-attention"]
    assert [each.kind for each in maps] == kinds
    layers = [1] if variant == "speedrun" else [0, 1]  # Its first layer is a convolution.
    for each in maps:
        assert each.layers == layers
        assert each.weights.shape == (len(layers), 4, len(each.queries), len(each.keys))
        torch.testing.assert_close(each.weights.sum(-1), torch.ones(len(layers), 4, len(each.queries)))
    assert "".join(maps[0].keys).removeprefix("<start>").removesuffix("<end>").replace(" ", "") == "Tobe<mask>not"
    assert bool(maps[0].weights.triu(1).any()) == (variant in ("span", "masked"))
    generation = model.task.start("To be <mask> not", 1)
    model.transformer(pack([generation.prompt], sources=[generation.source] * (variant == "span")), slice(None))
    torch.testing.assert_close(outputs[-2][: len(generation.prompt)], outputs[-1], atol=2e-5, rtol=0)


def test_attention_maps_of_a_hybrid_give_their_layers_indices():
    import_plugins([str(ROOT / "examples/recurrent_mixer.py")], "plugins")
    (maps,) = random_model("model.layers=4", "model.layer_types=[min_gru,attention]").attention("To be")
    assert (maps.layers, len(maps.weights)) == ([1, 3], 2)
    assert random_model("model.layer_types=[min_gru]").attention("To be") == []
