"""A real model, from the Hub."""

import json
import lzma

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import llmtrain
from llmtrain.model.packing import pack
from tests.helpers import ROOT

NAME = "HuggingFaceTB/SmolLM2-135M"


def loss(model, documents):
    logits = model.transformer(pack([ids[:-1] for ids in documents]), slice(None))
    return F.cross_entropy(logits, torch.tensor([token for ids in documents for token in ids[1:]])).item()


def test_greedy_text_is_that_of_transformers_and_int8_is_close():
    model = llmtrain.load(NAME, dtype="fp32", device="cpu")
    reference, tokenizer = (
        AutoModelForCausalLM.from_pretrained(NAME, dtype="float32"),
        AutoTokenizer.from_pretrained(NAME),
    )
    prompts, expected = ["The capital of France is", "def fibonacci(n):\n    if n < 2:"], []
    for prompt in prompts:
        given = tokenizer(prompt, return_tensors="pt")
        output = reference.generate(**given, max_new_tokens=16, do_sample=False)[0, given.input_ids.size(1) :]
        expected.append(tokenizer.decode(output))
    assert model.generate(prompts, max_tokens=16, temperature=0) == expected

    with lzma.open(ROOT / "llmtrain/demo/shakespeare.jsonl.xz") as scenes:
        documents = [model.tokenizer.encode([json.loads(next(scenes))["text"]])[0][:128].tolist() for _ in range(4)]
    small = llmtrain.load(NAME, dtype="fp32", int8=True, device="cpu")
    assert loss(small, documents) == pytest.approx(loss(model, documents), rel=0.01)
    assert small.weight_bytes <= 0.65 * 2 * reference.num_parameters()
