"""The model, as plain PyTorch modules. The names exported here are the public API for plug-ins.

Activations are [tokens, features]: a micro-batch's documents are concatenated, with no batch dimension.
A mixer is the layer of a block that moves information between tokens, such as attention. A plug-in is a user's class,
registered with `llmtrain.register` (see docs/extending.md).
Importing this package registers the built-in models, mixers, feed-forward layers, norms, positional encodings and
losses.
"""

from llmtrain.model import conv as conv
from llmtrain.model import encoders as encoders
from llmtrain.model.attention import Attention, DotProductAttention
from llmtrain.model.base import Model
from llmtrain.model.batch import Batch
from llmtrain.model.block import Block
from llmtrain.model.decoder import Decoder
from llmtrain.model.layer_config import LayerConfig
from llmtrain.model.losses import Outputs
from llmtrain.model.positions import rotate
from llmtrain.model.token_shift import TokenShift

__all__ = [
    "Attention",
    "Batch",
    "Block",
    "Decoder",
    "DotProductAttention",
    "LayerConfig",
    "Model",
    "Outputs",
    "TokenShift",
    "rotate",
]
