"""Multi-token prediction (arXiv 2404.19737) as an auxiliary loss: also predict the token after the next one.

llmtrain train data.train=corpus/ run.plugins=examples/multi_token_loss.py train.losses.second_token=0.3
"""

from torch import nn

import llmtrain

NO_TARGET = -100


@llmtrain.register("loss", "second_token")
class SecondToken(nn.Module):
    """A loss with its own projection, which is trained and checkpointed but not exported."""

    def __init__(self, config):
        super().__init__()
        self.projection = nn.Linear(config.dim, config.dim, bias=False)

    def forward(self, outputs):
        batch = outputs.batch
        is_last_in_document = batch.positions.roll(-1) == 0
        targets = batch.targets.roll(-1).masked_fill(is_last_in_document, NO_TARGET)
        return outputs.cross_entropy(self.projection(outputs.hidden), targets)  # A sum over tokens.
