"""The models of the denoising objectives: an encoder as in BERT, and an encoder-decoder as in T5."""

from llmtrain.model.encoders.bert import Encoder
from llmtrain.model.encoders.t5 import EncoderDecoder

__all__ = ["Encoder", "EncoderDecoder"]
