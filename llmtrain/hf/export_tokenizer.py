"""The tokenizer files of an export, in the spellings that `transformers` 4 and 5 both read."""

import json
from typing import Any

import tokenizers
from tokenizers import normalizers, pre_tokenizers
from tokenizers.processors import TemplateProcessing

from llmtrain.errors import UserError
from llmtrain.hf.config import Described
from llmtrain.hf.folder import GENERATION_CONFIG
from llmtrain.tokenizer import SentencePieceTokenizer, Tokenizer
from llmtrain.tokenizer.compare import compare, vocabulary_texts
from llmtrain.tokenizer.config_files import ADDED_TOKENS_KEY, TOKEN_LISTS, name_of
from llmtrain.tokenizer.convert import from_sentencepiece, read_proto
from llmtrain.tokenizer.interface import CONFIG_FILE, JSON_FILE, MODEL_FILE, SPACE
from llmtrain.tokenizer.json_model import JsonTokenizer

# With `split_special_tokens`, trainers that append the end token as text would never teach the model to stop.
# The others say how one version of `transformers` loaded the source.
DROPPED = (
    "split_special_tokens",
    "backend",
    "is_local",
    "local_files_only",
    "from_slow",
    "model_specific_special_tokens",
)


def tokenizer_files(tokenizer: Tokenizer, described: Described) -> dict[str, Any]:
    """The JSON files that make `AutoTokenizer` and `generate` treat text as training did, by name."""
    assert isinstance(tokenizer, SentencePieceTokenizer | JsonTokenizer)
    inherited, converted = tokenizer.inherited, isinstance(tokenizer, SentencePieceTokenizer)
    parsed = tokenizer.definition() if isinstance(tokenizer, JsonTokenizer) else _converted(tokenizer)
    bos, eos = parsed.id_to_token(tokenizer.bos_id), parsed.id_to_token(tokenizer.eos_id)
    config: dict[str, Any] = {"bos_token": bos, "eos_token": eos, "pad_token": _unused_token(parsed) or eos}
    config["clean_up_tokenization_spaces"] = False
    if inherited:
        config |= _passed_on(inherited.tokenizer_config, parsed) | {"eos_token": eos}
    else:  # Generation continues a batch of prompts from its right edge.
        config["padding_side"] = "left" if described.model.causal else "right"
    if not inherited or parsed.post_processor is None:
        _surround(parsed, tokenizer.prefix_ids)
    if described.model.objective == "masked":  # Its documents have no start token, and users type its mask.
        config["mask_token"] = _add_mask(parsed, described.vocab_size)
        _surround(parsed, (), (tokenizer.eos_id,))
    if isinstance(parsed.pre_tokenizer, pre_tokenizers.ByteLevel):  # `transformers` 4 overwrites it with this key.
        config["add_prefix_space"] = parsed.pre_tokenizer.add_prefix_space
    elif converted:  # For llama.cpp, which otherwise puts a space before each prompt.
        config["add_prefix_space"] = read_proto(tokenizer.files[MODEL_FILE]).normalizer_spec.add_dummy_prefix
    # The general class takes tokenizer.json as it is, where a model's own class would build another from it.
    config |= {"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": described.context}
    config["model_input_names"] = ["input_ids", "attention_mask"]
    definition = json.loads(parsed.to_str())
    config[ADDED_TOKENS_KEY] = {
        str(token["id"]): {key: value for key, value in token.items() if key != "id"}
        for token in definition["added_tokens"]
    }

    pad_id = parsed.token_to_id(config["pad_token"])
    generation: dict[str, Any] = {"bos_token_id": tokenizer.bos_id, "pad_token_id": pad_id}
    for key, value in inherited.generation_config.items() if inherited else ():
        if key not in generation or (type(value) is int and 0 <= value < tokenizer.vocab_size):
            generation[key] = value
    generation["eos_token_id"] = list(tokenizer.stop_ids) if len(tokenizer.stop_ids) > 1 else tokenizer.eos_id
    return {JSON_FILE: definition, CONFIG_FILE: config, GENERATION_CONFIG: generation}


def check_tokenizer_files(tokenizer: Tokenizer, files: dict[str, Any], corpus_texts: list[str]) -> None:
    exported = tokenizers.Tokenizer.from_str(json.dumps(files[JSON_FILE]))
    found = [
        f"{mismatch} {what}"
        for what, texts in (
            ("samples of the run's text", corpus_texts),
            ("texts made from its vocabulary", vocabulary_texts(tokenizer)),
        )
        if (mismatch := compare(tokenizer, exported, texts))
    ]
    if found:
        raise UserError(
            f"A {JSON_FILE} cannot express this model's tokenizer: it gives other ids than training did for "
            f"{' and '.join(found)}. To export all the same, add --allow-tokenizer-mismatch, "
            f"and tokenize with the export's {MODEL_FILE} where the ids must be exact."
        )


def _converted(tokenizer: SentencePieceTokenizer) -> tokenizers.Tokenizer:
    parsed = from_sentencepiece(tokenizer.files[MODEL_FILE])
    parsed.add_special_tokens([parsed.id_to_token(index) for index in (tokenizer.bos_id, tokenizer.eos_id)])
    return parsed


def _unused_token(parsed: tokenizers.Tokenizer) -> str | None:
    """Collators that mask padding by its id would mask the end token too, if that were the padding."""
    model = parsed.model
    if isinstance(model, tokenizers.models.BPE) and model.byte_fallback:
        special = {token.content for token in parsed.get_added_tokens_decoder().values() if token.special}
        return str(model.unk_token) if model.unk_token in special else None
    return None


def _passed_on(config: dict[str, Any], parsed: tokenizers.Tokenizer) -> dict[str, Any]:
    """An imported model's config. A token that training lacked is left out, or `transformers` would add it."""

    def known(token: Any) -> str | None:
        return name if (name := name_of(token)) and parsed.token_to_id(name) is not None else None

    kept, listed = dict[str, Any](), list[str]()
    for key, value in config.items():
        if key in TOKEN_LISTS and isinstance(value, list):  # Version 4 has no list under version 5's key.
            listed += filter(None, map(known, value))
        elif key in TOKEN_LISTS and isinstance(value, dict):
            kept[key] = {role: name for role, token in value.items() if (name := known(token))}
        elif key.endswith("_token") and name_of(value):
            kept |= {key: name} if (name := known(value)) else {}
        elif key not in (*DROPPED, *TOKEN_LISTS, "pad_token"):  # A null one would rule out batches.
            kept[key] = value
    return kept | ({"additional_special_tokens": list(dict.fromkeys(listed))} if listed else {})


def _surround(parsed: tokenizers.Tokenizer, before: tuple[int, ...], after: tuple[int, ...] = ()) -> None:
    parts = {key: ids for key, ids in {"START": before, "$A": (0,), "END": after}.items() if ids}
    tokens = [
        {"id": key, "ids": list(ids), "tokens": list(map(parsed.id_to_token, ids))}
        for key, ids in parts.items()
        if key != "$A"
    ]
    template = " ".join(parts)
    parsed.post_processor = TemplateProcessing(template, f"{template} {template.replace('$A', '$B')}", tokens)


def _add_mask(parsed: tokenizers.Tokenizer, mask_id: int) -> str:
    name = "<mask>"
    while parsed.token_to_id(name) is not None:
        name = f"<{name}>"
    spare = [f"<unused_{index}>" for index in range(parsed.get_vocab_size(), mask_id)]
    # It takes in the space before it, as the word that it stands for would. It is looked for in the normalised text,
    # since the text after it would otherwise be normalised apart, and get a dummy prefix of its own.
    absorb = normalizers.Replace(tokenizers.Regex(f"[ {SPACE}]{name}"), name)
    parsed.normalizer = normalizers.Sequence([parsed.normalizer, absorb]) if parsed.normalizer else absorb
    parsed.add_special_tokens([*spare, tokenizers.AddedToken(name, normalized=True, special=True)])
    return name
