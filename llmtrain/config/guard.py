"""The settings of the guard against gradient spikes and divergence."""

from dataclasses import dataclass

from llmtrain.config.fields import CHANGEABLE, setting


@dataclass(frozen=True)
class GuardConfig:
    enabled: bool = setting(True, CHANGEABLE, "Skip steps with a bad gradient, and roll back damaged weights.")
    loss_rise: float = setting(
        0.25, CHANGEABLE, "Check the weights when the median loss rises by this fraction.", gt=0, le=1e6
    )
    grad_norm_factor: float = setting(
        5.0,
        CHANGEABLE,
        "Skip a step if its loss is normal but its gradient norm is this many times the peak.",
        gt=1,
        le=1e6,
    )
    rollbacks: int = setting(3, CHANGEABLE, "How many rollbacks to try for one divergence before giving up.", ge=0)
