"""A step with a non-finite gradient is left out on the device. The guard finds out later, and keeps the record."""

import torch
from torch import Tensor

from llmtrain.errors import UserError
from llmtrain.training.state import TrainState

MOST_SKIPS_IN_A_ROW = 20


class Guard:
    def __init__(self, state: TrainState) -> None:
        self.state = state
        self.unread: dict[int, Tensor] = {}

    def note(self, taken: Tensor) -> None:
        self.unread[self.state.step] = taken

    def review(self) -> list[int]:
        """Wait for the steps noted so far, and return those that were skipped."""
        flags = torch.stack(list(self.unread.values())).tolist() if self.unread else []
        skipped = [step for step, taken in zip(self.unread, flags, strict=True) if not taken]
        self.unread.clear()
        self.state.skipped += skipped
        stretch = range(self.state.step - MOST_SKIPS_IN_A_ROW + 1, self.state.step + 1)
        if self.state.skipped[-len(stretch) :] == list(stretch):
            raise UserError(
                f"The run has diverged: every gradient since step {stretch[0]} is non-finite. "
                "Lower optim.lr, and go on from the last checkpoint with the same run.dir."
            )
        return skipped
