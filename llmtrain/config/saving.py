"""The settings of checkpoints."""

from dataclasses import dataclass

from llmtrain.config.fields import OPERATIONAL, setting

NO_REMOTE = "none"


@dataclass(frozen=True)
class CheckpointConfig:
    every: int | None = setting(None, OPERATIONAL, "Save every N steps.", ge=1)
    minutes: float | None = setting(15.0, OPERATIONAL, "Save when this long has passed since the last save.", gt=0)
    keep: int = setting(3, OPERATIONAL, "How many of the newest checkpoints to keep.", ge=1)
    milestone_every: int | None = setting(None, OPERATIONAL, "Every N steps, save one that is never pruned.", ge=1)
    from_step: int | None = setting(
        None, OPERATIONAL, "Resume from this step's checkpoint and set the later ones aside. It acts once.", ge=1
    )
    history: str | None = setting(
        None, OPERATIONAL, "Resume this history of the run, by the id that `llmtrain status` shows. It acts once."
    )
    remote: str | None = setting(
        None, OPERATIONAL, "An fsspec URL to copy the run to, and restore it from. It stays until set to `none`."
    )
