"""Make a `tokenizers` tokenizer encode a literal `</s>`, `<0x41>` or U+2581 in a text as ordinary text.

Only standard components are used, so the result can be exported.
"""

import re
from collections.abc import Collection
from typing import Any

import tokenizers
from tokenizers import Regex, models, normalizers, pre_tokenizers

from llmtrain.tokenizer.interface import NONCHARACTERS, SPACE, byte_tokens

PROBE = f"a{SPACE}b {SPACE}"


def with_literal_text(parsed: tokenizers.Tokenizer, symbols: Collection[str] = ()) -> tokenizers.Tokenizer:
    """Text that has none of these literals keeps its ids. This may modify `parsed`.

    `symbols` are pieces that the pre-tokenizer isolates, and that no sequence of merges produces.
    """
    parsed.encode_special_tokens = True
    has_bytes = all(parsed.token_to_id(token) is not None for token in byte_tokens(SPACE))
    separator = next((each for each in NONCHARACTERS if parsed.token_to_id(each) is None), NONCHARACTERS[0])
    special = [token.content for token in parsed.get_added_tokens_decoder().values() if token.special]
    # In a unigram model special tokens are pieces too, so it matches them unless the text is split inside them.
    patterns = [
        f"{re.escape(name[:-1])}(?={re.escape(name[-1])})" for name in special if _is_matched_in_text(parsed, name)
    ]
    if has_bytes and _is_matched_in_text(parsed, "<0xE2>"):
        patterns.append(f"<0x[0-9A-F]{{2}}(?=>(?!{separator * 2}))")
    if patterns:
        append_pre_tokenizer(parsed, pre_tokenizers.Split(Regex("|".join(patterns)), "merged_with_previous"))
    if has_bytes and not keeps_literal_space_symbol(parsed):
        escaping = _with_space_symbol_escaped(parsed, separator, symbols)
        if keeps_literal_space_symbol(escaping):  # Escaping fails if the tokenizer lowercases, or splits at digits.
            return escaping
    if symbols:
        _match_whole_pieces(parsed, symbols)
    return parsed


def try_encode(parsed: tokenizers.Tokenizer, text: str) -> list[int] | None:
    """The ids, or None if the text has an unknown character and the tokenizer has no `<unk>`."""
    try:
        return list(parsed.encode_batch_fast([text], add_special_tokens=False)[0].ids)
    except Exception:  # `tokenizers` raises plain Exception.
        return None


def keeps_literal_space_symbol(parsed: tokenizers.Tokenizer) -> bool:
    """Whether a literal U+2581 survives a round trip, instead of turning into a space."""
    text: str = parsed.decode(try_encode(parsed, PROBE) or [])
    return text.strip() == PROBE


def _match_whole_pieces(parsed: tokenizers.Tokenizer, wanted: Collection[str]) -> None:
    """Make a BPE model match a pre-token that equals one of the `wanted` pieces, though no merges produce that piece.

    `ignore_merges` does this, but for every piece. So each other piece that merges cannot produce is first split at the
    place where the merges would have split it.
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


def _is_matched_in_text(parsed: tokenizers.Tokenizer, name: str) -> bool:
    encoded = (try_encode(parsed, text) or [] for text in (name, f"{name} {name}"))
    return len(name) > 1 and any(parsed.token_to_id(name) in ids for ids in encoded)


def _with_space_symbol_escaped(
    parsed: tokenizers.Tokenizer, separator: str, symbols: Collection[str]
) -> tokenizers.Tokenizer:
    """A copy that rewrites a literal U+2581 as the names of its byte tokens, each as a separate pre-token."""
    copy = tokenizers.Tokenizer.from_str(parsed.to_str())
    escapes = [
        normalizers.Replace(each, separator + "".join(token + separator * 2 for token in byte_tokens(each)))
        for each in (separator, SPACE)
    ]
    copy.normalizer = normalizers.Sequence([*escapes, copy.normalizer] if copy.normalizer else escapes)
    escaped = Regex(f"{separator}(?:<0x..>{separator * 2}){{3}}")
    append_pre_tokenizer(copy, pre_tokenizers.Split(escaped, "isolated"))
    _match_whole_pieces(copy, symbols)
    append_pre_tokenizer(copy, pre_tokenizers.Split(separator, "removed"))
    return copy
