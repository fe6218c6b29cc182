"""The script that `WandbProcess` runs. It sends new lines of `metrics.jsonl` to wandb until its stdin closes."""

import json
import os
import select
import sys
from pathlib import Path
from typing import Any


def tail_metrics(arguments: dict[str, Any]) -> None:
    import wandb
    import yaml

    with os.fdopen(arguments["config_fd"], "rb") as config_copy:
        config = yaml.safe_load(config_copy)
    config.pop("slurm", None)  # The shell commands in `slurm.setup` may contain a secret.
    # Capturing the console or the machine's metadata would upload samples and the command line.
    settings = wandb.Settings(console="off", x_disable_meta=True, disable_git=True, save_code=False)
    resume = "allow" if arguments["init"]["mode"] == "online" else None
    with (
        Path(arguments["metrics"]).open("rb") as metrics,
        wandb.init(**arguments["init"], config=config, resume=resume, settings=settings) as run,  # type: ignore[arg-type]
    ):
        # wandb drops rows whose built-in step decreases, as it can after a resume, so use a custom step axis.
        run.define_metric("*", step_metric="step")
        metrics.seek(arguments["offset"])
        partial_line, ended = b"", False
        while not ended:
            ended = bool(select.select([sys.stdin], [], [], 1.0)[0])
            *lines, partial_line = (partial_line + metrics.read()).split(b"\n")
            for line in lines:
                run.log(json.loads(line))


if __name__ == "__main__":
    tail_metrics(json.loads(sys.argv[1]))
