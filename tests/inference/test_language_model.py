import pytest
import torch

import llmtrain
from llmtrain.errors import UserError
from llmtrain.inference import Sampling
from llmtrain.inference.texts import encode
from llmtrain.model.packing import pack
from tests.inference.models import RELEASED_RUN, VARIANTS, random_model, tokenizer


def dictate(monkeypatch, tokens):
    """Have the model write these."""
    left = iter(tokens)
    monkeypatch.setattr(Sampling, "draw", lambda self, logits, names: [next(left) for _ in names])


def after(prompt, text):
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
    tokens = after("To", " be 🎭 日本")
    dictate(monkeypatch, tokens)
    pieces = list(random_model().stream("To", max_tokens=len(tokens)))
    assert "".join(pieces) == " be 🎭 日本" and {"🎭", "日", "本"} <= set(pieces)


def test_a_span_model_fills_blanks_or_continues(monkeypatch):
    model, first = random_model(*VARIANTS["span"]), tokenizer().vocab_size
    dictate(monkeypatch, [*after("To", " be"), first + 1, *after("To", " not so"), first + 2])
    assert model.generate("To <mask>, or <mask>.") == "To be, or not so."
    dictate(monkeypatch, after("To", " be"))
    assert model.generate("To <mask>, or <mask>.", max_tokens=len(after("To", " be"))) == "To be, or <mask>."
    dictate(monkeypatch, [*after("To", " be"), first + 1])
    assert model.generate("To") == " be"
    with pytest.raises(UserError, match="4 blanks, and this model can fill 3"):
        model.generate("<mask>" * 4)


def test_a_masked_model_fills_each_blank_with_its_likeliest_token():
    model, mask = random_model("model.objective=masked"), tokenizer().vocab_size
    tokens = [*encode(tokenizer(), "To"), mask, *after("To", ", or"), mask, tokenizer().eos_id]
    best = model.transformer(pack([tokens]), slice(None))[:, :mask].argmax(-1).tolist()
    wanted = tokenizer().decode(guess if token == mask else token for token, guess in zip(tokens, best, strict=True))
    assert model.generate(["<mask> lord", "To <mask>, or <mask>"], temperature=0)[1] == wanted
    assert list(model.stream("To <mask>, or <mask>", temperature=0)) == [wanted]
    with pytest.raises(UserError, match=r"cannot continue a text\. Put <mask>"):
        model.generate("To be")


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        (["a", "x" * 40], {}, r"Prompt 2 has 4\d tokens, and the model's context is 32"),
        ("caf\udce9", {}, "not valid UTF-8"),
        ([1, 2], {}, "Prompt 1 must be text, not int"),
        ("a", {"max_new_tokens": 2}, "no option max_new_tokens. There are max_tokens"),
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
def test_smaller_weights_give_nearly_the_same_logits(variant, kind):
    exact, small = random_model(*VARIANTS[variant]), random_model(*VARIANTS[variant], **kind)
    batch = pack([range(10, 40)], sources=[range(50, 60)] * (variant == "span"))
    wanted, found = (model.transformer(batch, slice(None)) for model in (exact, small))
    assert 0 < ((found - wanted).norm(dim=1) / wanted.norm(dim=1)).median() < 0.06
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
    for each in maps:
        assert each.weights.shape == (2, 4, len(each.queries), len(each.keys))
        torch.testing.assert_close(each.weights.sum(-1), torch.ones(2, 4, len(each.queries)))
    assert "".join(maps[0].keys).removeprefix("<start>").removesuffix("<end>").replace(" ", "") == "Tobe<mask>not"
    assert bool(maps[0].weights.triu(1).any()) == (variant in ("span", "masked"))
    draft = model.task.draft("To be <mask> not", 1)
    model.transformer(pack([draft.prompt], sources=[draft.source] * (variant == "span")), slice(None))
    torch.testing.assert_close(outputs[-2][: len(draft.prompt)], outputs[-1], atol=2e-5, rtol=0)
