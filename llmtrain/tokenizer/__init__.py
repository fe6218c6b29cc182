"""Load a tokenizer, or train one."""

from llmtrain.tokenizer.interface import Tokenizer, fingerprint, save_tokenizer
from llmtrain.tokenizer.load import load_tokenizer
from llmtrain.tokenizer.sentencepiece_model import SentencePieceTokenizer
from llmtrain.tokenizer.train import train_tokenizer

__all__ = ["SentencePieceTokenizer", "Tokenizer", "fingerprint", "load_tokenizer", "save_tokenizer", "train_tokenizer"]
