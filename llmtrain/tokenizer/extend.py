"""Extend a sentencepiece model with the added tokens listed in its folder."""

from typing import Any

from llmtrain.errors import UserError
from llmtrain.tokenizer.added_tokens import add_to_definition, added_tokens
from llmtrain.tokenizer.compare import compare, vocabulary_texts
from llmtrain.tokenizer.config_files import name_of, special_token_names
from llmtrain.tokenizer.convert import from_sentencepiece, read_proto
from llmtrain.tokenizer.interface import JSON_FILE, MODEL_FILE
from llmtrain.tokenizer.json_model import JsonTokenizer
from llmtrain.tokenizer.sentencepiece_model import SentencePieceTokenizer


def extend_sentencepiece(
    plain: SentencePieceTokenizer, config: dict[str, Any], model_vocab_size: int | None = None
) -> SentencePieceTokenizer | JsonTokenizer:
    """Add the config's tokens to a sentencepiece tokenizer.

    Special tokens become control pieces. Any other added token requires converting to a `tokenizer.json`, because only
    `tokenizers` supports options such as `lstrip`.
    """
    proto = read_proto(plain.files[MODEL_FILE])
    size = len(proto.pieces)
    piece_types, config_tokens = proto.SentencePiece, added_tokens(config, plain.token_to_id, size, model_vocab_size)
    special_names = {*special_token_names(config), *(token.content for token in config_tokens if token.special)}
    # sentencepiece matches user-defined pieces in the text, which must not happen to special tokens.
    symbols = [
        piece for piece in proto.pieces if piece.type == piece_types.USER_DEFINED and piece.piece in special_names
    ]
    for piece in symbols:
        piece.type = piece_types.CONTROL
    tokens = [
        token
        for token in config_tokens
        if token.id >= size or (not token.special and proto.pieces[token.id].type == piece_types.NORMAL)
    ]
    default_ids = {"bos_token": plain.bos_id, "eos_token": plain.eos_id}
    names = {role: name_of(config.get(role)) or plain.id_to_token(index) for role, index in default_ids.items()}
    if all(token.special for token in tokens):
        for token in tokens:
            proto.pieces.add(piece=token.content, type=piece_types.CONTROL)
        return SentencePieceTokenizer(
            proto.SerializeToString() if tokens or symbols else plain.files[MODEL_FILE], names
        )

    model = proto.SerializeToString()
    converted = from_sentencepiece(model, "always" if config.get("legacy") else "never")
    if mismatch := compare(SentencePieceTokenizer(model), converted, vocabulary_texts(plain)):
        raise UserError(
            f"its added tokens need a {JSON_FILE}, and none can express this sentencepiece model: {mismatch} test "
            f"texts would get different ids. To accept that, have `transformers` write one: "
            "AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)."
        )
    # `lstrip`, `rstrip` and `single_word` depend on spaces, but normalisation replaces every space with U+2581. So a
    # token with one of these options is matched before normalisation.
    for token in tokens:
        token.normalized = token.normalized and not (token.lstrip or token.rstrip or token.single_word)
    return JsonTokenizer(add_to_definition(converted.to_str(), tokens).encode(), names)
