"""A step with a non-finite gradient is left out on the device. The guard finds out later, and keeps the record."""

from collections.abc import Iterator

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

    @property
    def overdue(self) -> bool:
        return len(self.unread) >= MOST_SKIPS_IN_A_ROW

    def review(self) -> Iterator[int]:
        """Wait for the steps noted so far, and yield those that were skipped."""
        unread, self.unread, skipped = self.unread, {}, self.state.skipped
        for step, taken in zip(unread, torch.stack(list(unread.values())).tolist() if unread else [], strict=True):
            if not taken:
                skipped.append(step)
                yield step
                if skipped[-MOST_SKIPS_IN_A_ROW:] == list(range(step - MOST_SKIPS_IN_A_ROW + 1, step + 1)):
                    raise UserError(
                        f"The run has diverged: no gradient from step {skipped[-MOST_SKIPS_IN_A_ROW]} to {step} is "
                        "finite. Lower optim.lr. With the same run.dir, it goes on from its last checkpoint, if any."
                    )
