"""The model, as plain modules. The names below are the public ones, for plug-ins to build on.

Activations are [tokens, features]: a micro-batch's documents lie end to end, with no batch dimension.
Importing this package registers the built-in models, mixers, feed-forward layers, norms, positions and losses.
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
