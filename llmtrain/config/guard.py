"""The settings of the guard against loss spikes and divergence."""

from dataclasses import dataclass

from llmtrain.config.fields import CHANGEABLE, setting


@dataclass(frozen=True)
class GuardConfig:
    enabled: bool = setting(True, CHANGEABLE, "Skip bad steps, and roll back when the run stays bad.")
    loss_rise: float = setting(0.25, CHANGEABLE, "A loss above the recent ones by this share is a spike.", gt=0)
    grad_norm_factor: float = setting(5.0, CHANGEABLE, "So is a gradient this many times the recent ones.", gt=1)
    rollbacks: int = setting(3, CHANGEABLE, "How often to roll back from one trouble before giving up.", ge=0)
