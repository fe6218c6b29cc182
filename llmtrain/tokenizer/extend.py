"""A sentencepiece model with the tokens that its folder adds."""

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
    plain: SentencePieceTokenizer, config: dict[str, Any], rows: int | None = None
) -> SentencePieceTokenizer | JsonTokenizer:
    """Special tokens become control pieces. Ordinary ones need `tokenizers`, which alone has their options."""
    proto = read_proto(plain.files[MODEL_FILE])
    size = len(proto.pieces)
    kinds, listed = proto.SentencePiece, added_tokens(config, plain.token_to_id, size, rows)
    special = {*special_token_names(config), *(token.content for token in listed if token.special)}
    # sentencepiece would find these in a text.
    symbols = [piece for piece in proto.pieces if piece.type == kinds.USER_DEFINED and piece.piece in special]
    for piece in symbols:
        piece.type = kinds.CONTROL
    tokens = [
        each for each in listed if each.id >= size or (not each.special and proto.pieces[each.id].type == kinds.NORMAL)
    ]
    own = {"bos_token": plain.bos_id, "eos_token": plain.eos_id}
    names = {role: name_of(config.get(role)) or plain.id_to_token(index) for role, index in own.items()}
    if all(token.special for token in tokens):
        for token in tokens:
            proto.pieces.add(piece=token.content, type=kinds.CONTROL)
        return SentencePieceTokenizer(
            proto.SerializeToString() if tokens or symbols else plain.files[MODEL_FILE], names
        )

    model = proto.SerializeToString()
    converted = from_sentencepiece(model, "always" if config.get("legacy") else "never")
    if mismatch := compare(SentencePieceTokenizer(model), converted, vocabulary_texts(plain)):
        raise UserError(
            f"its added tokens need a {JSON_FILE}, and none can express this sentencepiece model: {mismatch} test "
            f"texts would get other ids. To accept other ids, have `transformers` write one: "
            "AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)."
        )
    for token in tokens:  # The normalised text has no spaces left for these options to see.
        token.normalized = token.normalized and not (token.lstrip or token.rstrip or token.single_word)
    return JsonTokenizer(add_to_definition(converted.to_str(), tokens).encode(), names)
