"""Small Hugging Face folders, and models from them."""

import json
import logging
import warnings
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

import tokenizers
import torch
import transformers
from safetensors.torch import load_file

from llmtrain.checkpoint.models import open_model
from llmtrain.inference.weights import build_model
from llmtrain.model.packing import pack
from tests.tokenizer.texts import scenes

TOKENS = 300
SHAPE = {
    "vocab_size": TOKENS,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "bos_token_id": 0,
    "eos_token_id": 1,
}


@cache
def definition():
    model = tokenizers.ByteLevelBPETokenizer()
    model.train_from_iterator(scenes(2), TOKENS, special_tokens=["<A>", "<Z>", "<turn>"], show_progress=False)
    return model.to_str()


def write_hf_model(folder, model_type="llama", shard="1GB", dtype=torch.float32, **config):
    """Save a `transformers` model with random weights, and return it."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SHAPE | config)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=dtype).eval()
    randomise(model)
    model.save_pretrained(folder, max_shard_size=shard)
    (folder / "tokenizer.json").write_text(definition())
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<A>", "eos_token": "<Z>"}))
    return model


def randomise(model):
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, mean=name.endswith("norm.weight"), std=0.2)


def edit(path, drop=(), **changes):
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if key not in drop}))


def tensors_in(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def load(name, seq_len=64):
    stored = open_model(name)
    return build_model(replace(stored, seq_len=seq_len), torch.float32, False, torch.device("cpu"))


def logits_of(model, ids):
    return model(pack([ids.tolist()]), logits_at=slice(None))


def assert_generates_like(ours, reference, **options):
    """At each step of generation from a left-padded batch, the logits are ours for that sequence alone."""
    prompts = torch.arange(3, 24).view(3, 7)
    mask = torch.arange(7) >= torch.tensor([[0], [2], [6]])
    options |= {"max_new_tokens": 6, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    output = reference.generate(prompts, attention_mask=mask.long(), **options)
    for ids, length, logits in zip(output.sequences, mask.sum(1), torch.stack(output.logits, 1), strict=True):
        torch.testing.assert_close(logits, logits_of(ours, ids[7 - length : -1])[-6:], atol=2e-5, rtol=1e-5)


@contextmanager
def no_warning():
    """Assert that there is no Python warning, and none in the log of `transformers`."""
    records, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: records.append(record.getMessage())
    logging.Logger.warning_once.cache_clear()
    transformers.logging.add_handler(handler)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            warnings.simplefilter("ignore", DeprecationWarning)  # Python hides these from users.
            yield
    finally:
        transformers.logging.remove_handler(handler)
    assert not records
    assert not [str(warning.message) for warning in caught]
