"""The tokenizer files of an export, in a form that both `transformers` 4 and 5 read."""

import json
from typing import Any

import tokenizers
from tokenizers import normalizers, pre_tokenizers
from tokenizers.processors import TemplateProcessing

from llmtrain.errors import UserError
from llmtrain.hf.config import HFConfig
from llmtrain.hf.folder import GENERATION_CONFIG
from llmtrain.tokenizer import SentencePieceTokenizer, Tokenizer
from llmtrain.tokenizer.compare import compare, vocabulary_texts
from llmtrain.tokenizer.config_files import ADDED_TOKENS_KEY, TOKEN_LISTS, name_of
from llmtrain.tokenizer.convert import from_sentencepiece, read_proto
from llmtrain.tokenizer.interface import CONFIG_FILE, JSON_FILE, MODEL_FILE, SPACE
from llmtrain.tokenizer.json_model import JsonTokenizer

# Keys of an imported tokenizer config that are not exported. `split_special_tokens` tokenizes a special token's name as
# ordinary text, so a trainer that appends EOS as text would never teach the model to stop. The other keys only record
# how one version of `transformers` loaded the original tokenizer.
DROPPED_KEYS = (
    "split_special_tokens",
    "backend",
    "is_local",
    "local_files_only",
    "from_slow",
    "model_specific_special_tokens",
)


def tokenizer_files(tokenizer: Tokenizer, hf_config: HFConfig) -> dict[str, Any]:
    """Return {file name: contents} for the JSON files that make `AutoTokenizer` and `generate` match training."""
    assert isinstance(tokenizer, SentencePieceTokenizer | JsonTokenizer)
    inherited, converted = tokenizer.inherited, isinstance(tokenizer, SentencePieceTokenizer)
    hf_tokenizer = tokenizer.definition() if isinstance(tokenizer, JsonTokenizer) else _convert(tokenizer)
    bos, eos = hf_tokenizer.id_to_token(tokenizer.bos_id), hf_tokenizer.id_to_token(tokenizer.eos_id)
    config: dict[str, Any] = {"bos_token": bos, "eos_token": eos, "pad_token": _unused_token(hf_tokenizer) or eos}
    config["clean_up_tokenization_spaces"] = False
    if inherited:
        config |= _inherited_config(inherited.tokenizer_config, hf_tokenizer) | {"eos_token": eos}
    else:  # Batched generation needs left padding.
        config["padding_side"] = "left" if hf_config.model.causal else "right"
    if not inherited or hf_tokenizer.post_processor is None:
        _set_template(hf_tokenizer, tokenizer.prefix_ids)
    # A masked model has no BOS token, and its mask token must be recognised in text.
    if hf_config.model.objective == "masked":
        config["mask_token"] = _add_mask(hf_tokenizer, hf_config.vocab_size)
        _set_template(hf_tokenizer, (), (tokenizer.eos_id,))
    if isinstance(hf_tokenizer.pre_tokenizer, pre_tokenizers.ByteLevel):
        # `transformers` 4 overwrites the pre-tokenizer's setting with this key.
        config["add_prefix_space"] = hf_tokenizer.pre_tokenizer.add_prefix_space
    elif converted:  # For llama.cpp, which otherwise puts a space before each prompt.
        config["add_prefix_space"] = read_proto(tokenizer.files[MODEL_FILE]).normalizer_spec.add_dummy_prefix
    # The generic class uses tokenizer.json unchanged, whereas a model's own class would rebuild the tokenizer.
    config |= {"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": hf_config.context}
    config["model_input_names"] = ["input_ids", "attention_mask"]
    definition = json.loads(hf_tokenizer.to_str())
    config[ADDED_TOKENS_KEY] = {
        str(token["id"]): {key: value for key, value in token.items() if key != "id"}
        for token in definition["added_tokens"]
    }

    pad_id = hf_tokenizer.token_to_id(config["pad_token"])
    generation: dict[str, Any] = {"bos_token_id": tokenizer.bos_id, "pad_token_id": pad_id}
    for key, value in inherited.generation_config.items() if inherited else ():
        if key not in generation or (type(value) is int and 0 <= value < tokenizer.vocab_size):
            generation[key] = value
    generation["eos_token_id"] = list(tokenizer.stop_ids) if len(tokenizer.stop_ids) > 1 else tokenizer.eos_id
    return {JSON_FILE: definition, CONFIG_FILE: config, GENERATION_CONFIG: generation}


def check_tokenizer_files(tokenizer: Tokenizer, files: dict[str, Any], corpus_texts: list[str]) -> None:
    exported = tokenizers.Tokenizer.from_str(json.dumps(files[JSON_FILE]))
    mismatches = [
        f"{mismatch} {what}"
        for what, texts in (
            ("samples of the run's text", corpus_texts),
            ("texts made from its vocabulary", vocabulary_texts(tokenizer)),
        )
        if (mismatch := compare(tokenizer, exported, texts))
    ]
    if mismatches:
        raise UserError(
            f"A {JSON_FILE} cannot express this model's tokenizer: it gives different ids than training did for "
            f"{' and '.join(mismatches)}. To export anyway, add --allow-tokenizer-mismatch, "
            f"and tokenize with the export's {MODEL_FILE} where the ids must be exact."
        )


def _convert(tokenizer: SentencePieceTokenizer) -> tokenizers.Tokenizer:
    hf_tokenizer = from_sentencepiece(tokenizer.files[MODEL_FILE])
    hf_tokenizer.add_special_tokens([hf_tokenizer.id_to_token(index) for index in (tokenizer.bos_id, tokenizer.eos_id)])
    return hf_tokenizer


def _unused_token(hf_tokenizer: tokenizers.Tokenizer) -> str | None:
    """A token to pad with, if there is one. Padding with EOS makes collators mask the real EOS tokens too."""
    model = hf_tokenizer.model
    if isinstance(model, tokenizers.models.BPE) and model.byte_fallback:
        special = {token.content for token in hf_tokenizer.get_added_tokens_decoder().values() if token.special}
        return str(model.unk_token) if model.unk_token in special else None
    return None


def _inherited_config(config: dict[str, Any], hf_tokenizer: tokenizers.Tokenizer) -> dict[str, Any]:
    """Return an imported tokenizer config without tokens outside the vocabulary, which `transformers` would add."""

    def known(token: Any) -> str | None:
        return name if (name := name_of(token)) and hf_tokenizer.token_to_id(name) is not None else None

    kept, extra_tokens = dict[str, Any](), list[str]()
    for key, value in config.items():
        if key in TOKEN_LISTS and isinstance(value, list):  # `transformers` 4 fails on a list under version 5's key.
            extra_tokens += filter(None, map(known, value))
        elif key in TOKEN_LISTS and isinstance(value, dict):
            kept[key] = {role: name for role, token in value.items() if (name := known(token))}
        elif key.endswith("_token") and name_of(value):
            kept |= {key: name} if (name := known(value)) else {}
        elif key not in (*DROPPED_KEYS, *TOKEN_LISTS, "pad_token"):  # A null pad_token would prevent batching.
            kept[key] = value
    return kept | ({"additional_special_tokens": list(dict.fromkeys(extra_tokens))} if extra_tokens else {})


def _set_template(hf_tokenizer: tokenizers.Tokenizer, before: tuple[int, ...], after: tuple[int, ...] = ()) -> None:
    parts = {key: ids for key, ids in {"START": before, "$A": (0,), "END": after}.items() if ids}
    tokens = [
        {"id": key, "ids": list(ids), "tokens": list(map(hf_tokenizer.id_to_token, ids))}
        for key, ids in parts.items()
        if key != "$A"
    ]
    template = " ".join(parts)
    hf_tokenizer.post_processor = TemplateProcessing(template, f"{template} {template.replace('$A', '$B')}", tokens)


def _add_mask(hf_tokenizer: tokenizers.Tokenizer, mask_id: int) -> str:
    name = "<mask>"
    while hf_tokenizer.token_to_id(name) is not None:
        name = f"<{name}>"
    unused = [f"<unused_{index}>" for index in range(hf_tokenizer.get_vocab_size(), mask_id)]
    # The mask token includes the space before it, as a word's token does. The mask is matched after normalisation.
    # Otherwise the text after the mask would be normalised separately, and get its own dummy prefix (the space that
    # sentencepiece adds at the start of a text).
    absorb = normalizers.Replace(tokenizers.Regex(f"[ {SPACE}]{name}"), name)
    hf_tokenizer.normalizer = (
        normalizers.Sequence([hf_tokenizer.normalizer, absorb]) if hf_tokenizer.normalizer else absorb
    )
    hf_tokenizer.add_special_tokens([*unused, tokenizers.AddedToken(name, normalized=True, special=True)])
    return name
