"""Run wandb in a separate process that tails `metrics.jsonl`, so that it can neither block nor crash training."""

import json
import logging
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile

from llmtrain.config.monitoring import WandbConfig
from llmtrain.config.schema import Config
from llmtrain.runs.folder import RunFolder

log = logging.getLogger(__name__)

SCRIPT = Path(__file__).with_name("wandb_script.py")
SECONDS_TO_FINISH = 20


def wandb_mode(config: WandbConfig) -> str:
    return config.mode or os.environ.get("WANDB_MODE") or ("online" if config.project else "offline")


class WandbProcess:
    def __init__(self, config: Config, run: RunFolder) -> None:
        self.process: subprocess.Popen[bytes] | None = None
        self.log_file = run.path / "wandb.log"
        if (mode := wandb_mode(config.wandb)) == "disabled":
            return
        arguments = {
            "metrics": str(run.metrics_file),
            "offset": run.metrics_file.stat().st_size,
            "init": {
                "id": run.identity().id,
                "name": run.path.resolve().name,
                "dir": str(run.path),
                "mode": mode,
                "project": config.wandb.project or os.environ.get("WANDB_PROJECT", "llmtrain"),
                "entity": config.wandb.entity,
            },
        }
        if mode == "online":
            log.info("wandb    uploading metrics and settings; the link will be in %s", self.log_file)
        # The process gets a copy of the config, because a save renames `config.pending.yaml`, perhaps before it starts.
        # The copy is not a command-line argument, since those have a size limit and other users can read them.
        with self.log_file.open("wb") as output, TemporaryFile() as config_copy:
            config_copy.write(run.latest_config_file().read_bytes())
            config_copy.seek(0)
            self.process = subprocess.Popen(
                [sys.executable, "-P", SCRIPT, json.dumps(arguments | {"config_fd": config_copy.fileno()})],
                pass_fds=[config_copy.fileno()],
                stdin=subprocess.PIPE,  # The pipe closes when training ends, even on a crash.
                stdout=output,
                stderr=output,
                env={"WANDB_ERROR_REPORTING": "false"} | os.environ,
                start_new_session=True,  # Ctrl-C does not reach the process, so it still sends the last step.
            )

    def warn_if_failed(self) -> None:
        if self.process and self.process.poll():
            reason = self.log_file.read_text(errors="replace").strip().rpartition("\n")[2]
            log.warning("wandb has failed (%s). Training continues, and metrics.jsonl is complete.", reason)
            self.process.communicate()
            self.process = None

    def close(self) -> None:
        if self.process is None:
            return
        with suppress(subprocess.TimeoutExpired):
            self.process.communicate(timeout=SECONDS_TO_FINISH)
        if self.process.returncode is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            log.warning("wandb did not finish in %d s. metrics.jsonl is complete.", SECONDS_TO_FINISH)
        else:
            self.warn_if_failed()
