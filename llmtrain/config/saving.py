"""The checkpoint settings."""

from dataclasses import dataclass

from llmtrain.config.fields import OPERATIONAL, setting

NO_REMOTE = "none"


@dataclass(frozen=True)
class CheckpointConfig:
    every: int | None = setting(None, OPERATIONAL, "Save every N steps.", ge=1)
    minutes: float | None = setting(
        15.0, OPERATIONAL, "Save when this many minutes have passed since the last save.", gt=0
    )
    keep: int = setting(3, OPERATIONAL, "How many of the newest checkpoints to keep.", ge=1)
    milestone_every: int | None = setting(
        None, OPERATIONAL, "Every N steps, save a checkpoint that is never pruned.", ge=1
    )
    from_step: int | None = setting(
        None,
        OPERATIONAL,
        "Resume from this step's checkpoint. Later checkpoints are kept as another history. Takes effect only once.",
        ge=1,
    )
    history: str | None = setting(
        None, OPERATIONAL, "Resume the history with this id, as shown by `llmtrain status`. Takes effect only once."
    )
    remote: str | None = setting(
        None,
        OPERATIONAL,
        "An fsspec URL to upload the run to and restore it from. The run keeps using it until you set `none`.",
    )
