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


def with_literal_text(tokenizer: tokenizers.Tokenizer, symbols: Collection[str] = ()) -> tokenizers.Tokenizer:
    """Return a tokenizer that encodes those literals as text, and other text as before. May modify its argument.

    `symbols` are pieces that the pre-tokenizer isolates, and that no sequence of merges produces.
    """
    tokenizer.encode_special_tokens = True
    has_byte_tokens = all(tokenizer.token_to_id(token) is not None for token in byte_tokens(SPACE))
    separator = next(
        (character for character in NONCHARACTERS if tokenizer.token_to_id(character) is None), NONCHARACTERS[0]
    )
    special = [token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special]
    # A unigram model has its special tokens among its pieces, and so matches them in ordinary text. To prevent that,
    # split the text before the last character of each such token.
    patterns = [
        f"{re.escape(name[:-1])}(?={re.escape(name[-1])})" for name in special if _is_matched_in_text(tokenizer, name)
    ]
    if has_byte_tokens and _is_matched_in_text(tokenizer, "<0xE2>"):
        patterns.append(f"<0x[0-9A-F]{{2}}(?=>(?!{separator * 2}))")
    if patterns:
        append_pre_tokenizer(tokenizer, pre_tokenizers.Split(Regex("|".join(patterns)), "merged_with_previous"))
    if has_byte_tokens and not keeps_literal_space_symbol(tokenizer):
        escaping_tokenizer = _with_space_symbol_escaped(tokenizer, separator, symbols)
        # Escaping fails if the tokenizer lowercases, or splits at digits.
        if keeps_literal_space_symbol(escaping_tokenizer):
            return escaping_tokenizer
    if symbols:
        _match_whole_pieces(tokenizer, symbols)
    return tokenizer


def try_encode(tokenizer: tokenizers.Tokenizer, text: str) -> list[int] | None:
    """The ids, or None if the text has an unknown character and the tokenizer has no `<unk>`."""
    try:
        return list(tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)
    except Exception:  # `tokenizers` raises plain Exception.
        return None


def keeps_literal_space_symbol(tokenizer: tokenizers.Tokenizer) -> bool:
    """Whether a literal U+2581 survives a round trip, instead of turning into a space."""
    text: str = tokenizer.decode(try_encode(tokenizer, PROBE) or [])
    return text.strip() == PROBE


def _match_whole_pieces(tokenizer: tokenizers.Tokenizer, wanted: Collection[str]) -> None:
    """Make a BPE model match a pre-token that equals one of the `wanted` pieces, though no merges produce that piece.

    Setting `ignore_merges` does this, but for all pieces. To keep the other unreachable pieces from matching, a
    pre-tokenizer first splits each of them where BPE would have split it.
    """
    if not isinstance(model := tokenizer.model, models.BPE) or model.ignore_merges:
        return
    patterns = []
    for piece in sorted(tokenizer.get_vocab(with_added_tokens=False)):
        if len(piece) > 1 and piece not in wanted and (first := model.tokenize(piece)[0].value) != piece:
            start = first if piece.startswith(first) else piece[0]
            patterns.append(rf"{re.escape(start)}(?={re.escape(piece[len(start) :])}\z)")
    if patterns:
        append_pre_tokenizer(tokenizer, pre_tokenizers.Split(Regex(rf"\A(?:{'|'.join(patterns)})"), "isolated"))
    model.ignore_merges = True


def append_pre_tokenizer(tokenizer: tokenizers.Tokenizer, step: Any) -> None:
    existing = tokenizer.pre_tokenizer
    tokenizer.pre_tokenizer = step if existing is None else pre_tokenizers.Sequence([existing, step])


def _is_matched_in_text(tokenizer: tokenizers.Tokenizer, name: str) -> bool:
    encoded = (try_encode(tokenizer, text) or [] for text in (name, f"{name} {name}"))
    return len(name) > 1 and any(tokenizer.token_to_id(name) in ids for ids in encoded)


def _with_space_symbol_escaped(
    tokenizer: tokenizers.Tokenizer, separator: str, symbols: Collection[str]
) -> tokenizers.Tokenizer:
    """A copy that rewrites a literal U+2581 as the names of its byte tokens, each as a separate pre-token."""
    copy = tokenizers.Tokenizer.from_str(tokenizer.to_str())
    escapes = [
        normalizers.Replace(character, separator + "".join(token + separator * 2 for token in byte_tokens(character)))
        for character in (separator, SPACE)
    ]
    copy.normalizer = normalizers.Sequence([*escapes, copy.normalizer] if copy.normalizer else escapes)
    escaped = Regex(f"{separator}(?:<0x..>{separator * 2}){{3}}")
    append_pre_tokenizer(copy, pre_tokenizers.Split(escaped, "isolated"))
    _match_whole_pieces(copy, symbols)
    append_pre_tokenizer(copy, pre_tokenizers.Split(separator, "removed"))
    return copy
