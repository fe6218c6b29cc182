"""A real model, from the Hub."""

import pytest
import torch
import transformers

from llmtrain.checkpoint.export import export
from llmtrain.checkpoint.models import open_model
from tests.hf.folders import load, logits_of, no_warning, tensors_in
from tests.tokenizer.texts import AWKWARD

NAME = "HuggingFaceTB/SmolLM2-135M"


@pytest.fixture(scope="module")
def stored():
    return open_model(NAME)


@torch.no_grad()
def test_it_has_the_logits_and_the_greedy_text_of_transformers(stored):
    reference = transformers.AutoModelForCausalLM.from_pretrained(stored.path, dtype=torch.float32)
    prompt, tokenizer = "The capital of France is", stored.tokenizer
    inputs = transformers.AutoTokenizer.from_pretrained(stored.path)(prompt, return_tensors="pt")
    assert inputs.input_ids[0].tolist() == [*tokenizer.prefix_ids, *tokenizer.encode([prompt])[0]]
    ids = reference.generate(**inputs, max_new_tokens=12, do_sample=False)[0]
    logits, length = logits_of(load(stored.path), ids), inputs.input_ids.shape[1]
    torch.testing.assert_close(logits, reference(ids[None]).logits[0], atol=1e-4, rtol=0)
    assert logits[length - 1 : -1].argmax(-1).equal(ids[length:])


def test_it_exports_back_bit_for_bit(stored, tmp_path):
    export(stored, tmp_path, torch.bfloat16)
    original, again = tensors_in(stored.path), tensors_in(tmp_path)
    assert again.keys() == original.keys()
    assert all(again[name].view(torch.int16).equal(original[name].view(torch.int16)) for name in original)
    with no_warning():
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        auto = transformers.AutoTokenizer.from_pretrained(tmp_path)
    texts = [text for text in AWKWARD if "<|endoftext|>" not in text]
    assert auto(texts).input_ids == [ids.tolist() for ids in stored.tokenizer.encode(texts)]
