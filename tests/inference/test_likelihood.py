import numpy as np
import pytest
import torch
import transformers

import llmtrain
from llmtrain.cli import main
from llmtrain.errors import UserError
from llmtrain.inference import LogLikelihood, likelihood
from llmtrain.inference.tokens import encode_pair
from llmtrain.model.packing import pack
from llmtrain.tokenizer import load_tokenizer
from tests.helpers import CPU, PeakMemory, run
from tests.inference.models import VARIANTS, random_model

PAIRS = [
    ("To be", " or not to be"),
    ("", "What is it"),
    ("my lord", ","),
    ("my lord", "."),  # The same input as the one before.
    ("my", " lord,"),
    ("ROMEO:\n", "O"),
    ("O", " 日本"),
]


@pytest.fixture(scope="module")
def models(small_run, tmp_path_factory):
    """A trained run, and its export as transformers loads it."""
    folder = tmp_path_factory.mktemp("likelihood")
    run(CPU, *small_run, f"run.dir={folder}/run")
    assert main(["export", f"{folder}/run", f"{folder}/export", "--dtype", "fp32"]) == 0
    return (
        llmtrain.load(folder / "run", dtype="fp32", device="cpu"),
        transformers.AutoModelForCausalLM.from_pretrained(folder / "export").requires_grad_(False),
        transformers.AutoTokenizer.from_pretrained(folder / "export"),
    )


def assert_score(found, logits, targets):
    logits, targets = logits[-len(targets) :].double(), torch.tensor(targets)
    expected = -torch.nn.functional.cross_entropy(logits, targets, reduction="sum").item()
    assert found == LogLikelihood(pytest.approx(expected, abs=1e-4), logits.argmax(1).equal(targets), len(targets))


def test_logits_are_those_of_transformers(models):
    model, reference, tokenizer = models
    ids = torch.randint(301, (3, 32), generator=torch.Generator().manual_seed(0))
    expected = reference(ids).logits
    for given in (ids, ids.int(), ids.tolist(), ids.numpy().astype(np.uint16)):
        torch.testing.assert_close(model(given), expected, atol=1e-5, rtol=0)
        torch.testing.assert_close(model(given[1]), expected[1], atol=1e-5, rtol=0)
    assert model.encode("To be, or") == tokenizer("To be, or").input_ids


@pytest.mark.parametrize("small_batches", [False, True])
def test_log_likelihoods_are_those_of_transformers(models, monkeypatch, small_batches):
    model, reference, tokenizer = models
    if small_batches:
        monkeypatch.setattr(likelihood, "PROMPT_TOKENS_PER_BATCH", 12)
        monkeypatch.setattr(likelihood, "LOGITS_PER_CHUNK", 3 * 301)
    for (context, continuation), found in zip(PAIRS, model.log_likelihoods(iter(PAIRS)), strict=True):
        given, joined = tokenizer(context).input_ids, tokenizer(context + continuation).input_ids
        targets, logits = joined[len(given) :], reference(torch.tensor([joined[:-1]])).logits[0]
        assert_score(found, logits, targets)
        for pair in [(given, targets), (context, torch.tensor(targets)), (given, continuation)]:
            assert_score(model.log_likelihood(*pair), logits, targets)


def test_only_what_transformers_generates_greedily_is_greedy(models):
    model, reference, _ = models
    given = model.encode("To be")
    greedy = reference.generate(torch.tensor([given]), max_new_tokens=3, do_sample=False)[0, len(given) :].tolist()
    others = [[*greedy[:index], greedy[index] ^ 1, *greedy[index + 1 :]] for index in range(len(greedy))]
    found = model.log_likelihoods((given, each) for each in [greedy, *others])
    assert [each.is_greedy for each in found] == [True] + [False] * len(others)


def test_a_token_across_the_boundary_goes_to_the_continuation(models):
    tokenizer, text = models[0].tokenizer, "What is there, my lord? Nothing"
    encoded = models[2](text, add_special_tokens=False, return_offsets_mapping=True)
    ends = [end for _, end in encoded.offset_mapping]
    assert len(ends) < len(text)
    for cut in range(len(text)):
        split = sum(end <= len(text[:cut].rstrip(" ")) for end in ends)
        expected = encoded.input_ids[:split], encoded.input_ids[split:]
        assert encode_pair(tokenizer, text[:cut], text[cut:]) == expected, cut


def test_a_continuation_that_changes_its_contexts_tokens_is_split_at_the_right_token(tmp_path):
    vocab = {token: index for index, token in enumerate(["<|endoftext|>", "a", "b", "c", "ab", "bc"])}
    transformers.GPT2Tokenizer(vocab=vocab, merges=[("b", "c"), ("a", "b")]).save_pretrained(tmp_path)
    tokenizer = load_tokenizer(tmp_path)
    assert encode_pair(tokenizer, "ab", "c") == ([vocab["a"]], [vocab["bc"]])
    # This tokenizer has no start token, and the first token must still be predicted from something.
    assert likelihood.make_request(("b", "c"), tokenizer, 8) == ((vocab["<|endoftext|>"],), [vocab["bc"]])


def test_empty_inputs_and_a_full_context():
    model = random_model()
    assert model.log_likelihoods([]) == []
    assert model.log_likelihoods([("To ", ""), ("", ""), ([], [])]) == [LogLikelihood(0.0, True, 0)] * 3
    assert model.log_likelihood([], [7, 8]) == model.log_likelihood([model.tokenizer.bos_id], [7, 8])
    assert model.log_likelihood([7] * 30, [8] * 3).tokens == 3


@pytest.mark.parametrize(
    ("variant", "int8"), [*((name, False) for name in VARIANTS if name != "span"), ("experts", True)]
)
def test_each_architectures_log_likelihoods_match_its_logits(variant, int8):
    model = random_model(*VARIANTS[variant], int8=int8)
    pairs = [(list(range(10, 10 + length)), [50, 60, length]) for length in (20, 1, 7)]
    for (given, targets), found in zip(pairs, model.log_likelihoods(pairs), strict=True):
        assert_score(found, model(given + targets)[:-1], targets)


def test_memory_does_not_grow_with_the_number_of_pairs(monkeypatch):
    monkeypatch.setattr(likelihood, "PROMPT_TOKENS_PER_BATCH", 128)
    monkeypatch.setattr(likelihood, "LOGITS_PER_CHUNK", 16 * 301)
    model = random_model()
    with PeakMemory() as memory:
        model.log_likelihoods(([first], [9] * 32) for first in range(24))
    assert memory.largest < 4 * 128 * model.transformer.vocab_size / 2  # Half of one batch's logits.


def test_encoders_give_logits_but_no_log_likelihood():
    masked, span = random_model("model.objective=masked"), random_model(*VARIANTS["span"])
    ids, sources = [[5, 6, 7], [8, 9, masked.tokenizer.vocab_size]], [[10, 11], [12, 13]]
    torch.testing.assert_close(masked(ids)[1], masked.transformer(pack(ids[1:]), slice(None)))
    expected = span.transformer(pack(ids[1:], sources=sources[1:]), slice(None))
    torch.testing.assert_close(span(ids, encoder_ids=sources)[1], expected)
    for model in (masked, span):
        with pytest.raises(UserError, match=f"predicts the next token.*objective={model.config.objective}"):
            model.log_likelihood("To", " be")
    with pytest.raises(UserError, match="also needs its encoder's input"):
        span(ids)
    with pytest.raises(UserError, match="batch size of 2, and encoder_ids of 1"):
        span(ids, encoder_ids=sources[0])
    with pytest.raises(UserError, match="Only an encoder-decoder"):
        masked(ids, encoder_ids=sources)


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ("To be", r"not text. Get them from `model.encode"),
        ([], "not empty"),
        (5, r"\[length\] or \[batch, length\]"),
        ([[1, 2], [3]], "rows of equal length"),
        (torch.ones(3), "not float32"),
        (None, "integer token ids"),
        ([1, -100], "token id -100"),
        ([10**6], "token id 1000000, and the model's ids are 0 to"),
        ([1] * 33, "33 tokens, and the model's context length is 32"),
    ],
)
def test_bad_ids_are_refused(ids, message):
    with pytest.raises(UserError, match=message):
        random_model()(ids)


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        ("ab", r"must be a \(context, continuation\) tuple"),
        (([1] * 30, [1] * 4), "needs 33 tokens of input, and the model's context length is 32"),
        (("a", [[1]]), "must hold text or flat lists"),
        (("a", ["b", "c"]), "must be integer token ids"),
        (("a", [10**6]), "has the token id"),
        (("a", "caf\udce9"), "is not valid UTF-8"),
    ],
)
def test_a_bad_pair_is_named(pair, message):
    with pytest.raises(UserError, match=f"Pair 2 {message}"):
        random_model().log_likelihoods([("a", "b"), pair])
