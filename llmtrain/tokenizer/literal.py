"""Make a `tokenizers` tokenizer read its own notation as text: a typed `</s>`, `<0x41>` or U+2581.

Only stock components are used, so the result can be exported.
"""

import re
from collections.abc import Collection
from typing import Any

import tokenizers
from tokenizers import Regex, models, normalizers, pre_tokenizers

from llmtrain.tokenizer.interface import NONCHARACTERS, SPACE, byte_tokens

PROBE = f"a{SPACE}b {SPACE}"


def with_literal_text(parsed: tokenizers.Tokenizer, symbols: Collection[str] = ()) -> tokenizers.Tokenizer:
    """It may change `parsed`. Text with none of that notation keeps its ids.

    `symbols` are pieces that the pre-tokenizer isolates, and that no merges lead to.
    """
    parsed.encode_special_tokens = True
    has_bytes = all(parsed.token_to_id(token) is not None for token in byte_tokens(SPACE))
    separator = next((each for each in NONCHARACTERS if parsed.token_to_id(each) is None), NONCHARACTERS[0])
    special = [token.content for token in parsed.get_added_tokens_decoder().values() if token.special]
    # A unigram model has these among its pieces, and finds them in a text unless the text is split inside them.
    patterns = [f"{re.escape(name[:-1])}(?={re.escape(name[-1])})" for name in special if _is_found(parsed, name)]
    if has_bytes and _is_found(parsed, "<0xE2>"):
        patterns.append(f"<0x[0-9A-F]{{2}}(?=>(?!{separator * 2}))")
    if patterns:
        append_pre_tokenizer(parsed, pre_tokenizers.Split(Regex("|".join(patterns)), "merged_with_previous"))
    if has_bytes and not keeps_space_mark(parsed):
        escaping = _escaping_space_mark(parsed, separator, symbols)
        if keeps_space_mark(escaping):  # Not if the tokenizer lowercases, or splits at digits.
            return escaping
    if symbols:
        _look_up_whole(parsed, symbols)
    return parsed


def try_encode(parsed: tokenizers.Tokenizer, text: str) -> list[int] | None:
    """None for a text with an unknown character, if the tokenizer has no `<unk>`."""
    try:
        return list(parsed.encode_batch_fast([text], add_special_tokens=False)[0].ids)
    except Exception:  # `tokenizers` raises plain Exception.
        return None


def keeps_space_mark(parsed: tokenizers.Tokenizer) -> bool:
    text: str = parsed.decode(try_encode(parsed, PROBE) or [])
    return text.strip() == PROBE


def _look_up_whole(parsed: tokenizers.Tokenizer, wanted: Collection[str]) -> None:
    """Let a BPE model find `wanted` pieces that no merges lead to, where one is a whole pre-token.

    `ignore_merges` does so for every piece. So each other piece of that kind is split where the merges would split it.
    """
    if not isinstance(model := parsed.model, models.BPE) or model.ignore_merges:
        return
    patterns = []
    for piece in sorted(parsed.get_vocab(with_added_tokens=False)):
        if len(piece) > 1 and piece not in wanted and (first := model.tokenize(piece)[0].value) != piece:
            start = first if piece.startswith(first) else piece[0]
            patterns.append(rf"{re.escape(start)}(?={re.escape(piece[len(start) :])}\z)")
    if patterns:
        append_pre_tokenizer(parsed, pre_tokenizers.Split(Regex(rf"\A(?:{'|'.join(patterns)})"), "isolated"))
    model.ignore_merges = True


def append_pre_tokenizer(parsed: tokenizers.Tokenizer, step: Any) -> None:
    before = parsed.pre_tokenizer
    parsed.pre_tokenizer = step if before is None else pre_tokenizers.Sequence([before, step])


def _is_found(parsed: tokenizers.Tokenizer, name: str) -> bool:
    encoded = (try_encode(parsed, text) or [] for text in (name, f"{name} {name}"))
    return len(name) > 1 and any(parsed.token_to_id(name) in ids for ids in encoded)


def _escaping_space_mark(
    parsed: tokenizers.Tokenizer, separator: str, symbols: Collection[str]
) -> tokenizers.Tokenizer:
    """A copy that writes out a typed U+2581 as the names of its byte tokens, each a pre-token of its own."""
    copy = tokenizers.Tokenizer.from_str(parsed.to_str())
    escapes = [
        normalizers.Replace(each, separator + "".join(token + separator * 2 for token in byte_tokens(each)))
        for each in (separator, SPACE)
    ]
    copy.normalizer = normalizers.Sequence([*escapes, copy.normalizer] if copy.normalizer else escapes)
    escaped = Regex(f"{separator}(?:<0x..>{separator * 2}){{3}}")
    append_pre_tokenizer(copy, pre_tokenizers.Split(escaped, "isolated"))
    _look_up_whole(copy, symbols)
    append_pre_tokenizer(copy, pre_tokenizers.Split(separator, "removed"))
    return copy
