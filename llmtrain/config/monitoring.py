"""The settings for evaluation, logging, wandb and profiling."""

from dataclasses import dataclass
from typing import Literal

from llmtrain.config.fields import OPERATIONAL, setting


@dataclass(frozen=True)
class EvalConfig:
    every: int | None = setting(
        None, OPERATIONAL, "Evaluate every N steps. Unset: up to 10 times per run, using at most 2% of its time.", ge=1
    )
    tokens: int = setting(2**21, OPERATIONAL, "The maximum number of validation tokens per source.", ge=1, le=10**15)
    sample_tokens: int = setting(
        128, OPERATIONAL, "The length of the sample printed at the end. 0 for none.", ge=0, le=10**6
    )


@dataclass(frozen=True)
class LogConfig:
    every: int = setting(10, OPERATIONAL, "Log every N steps.", ge=1)


@dataclass(frozen=True)
class WandbConfig:
    project: str | None = setting(None, OPERATIONAL, "The wandb project. Setting it turns uploading on.")
    entity: str | None = setting(None, OPERATIONAL, "The team or user that owns the project.")
    mode: Literal["online", "offline", "disabled"] | None = setting(
        None, OPERATIONAL, "Unset: `WANDB_MODE`, else online with a project and offline without."
    )


@dataclass(frozen=True)
class ProfileConfig:
    steps: int | list[int] | None = setting(
        None, OPERATIONAL, "The steps to profile, such as `20` or `[20,500]`. Output goes to the run's `profile/`."
    )
    all_ranks: bool = setting(False, OPERATIONAL, "Profile every rank, and not only rank 0.")

    @property
    def step_list(self) -> list[int]:
        return [self.steps] if isinstance(self.steps, int) else self.steps or []

    def problems(self) -> list[str]:
        return [
            f"profile.steps: the first step is 1, so there is no step {step}." for step in self.step_list if step < 1
        ]
