"""Submit, find and cancel a run's Slurm job."""

import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from llmtrain.config.dump import to_yaml
from llmtrain.config.schema import Config
from llmtrain.errors import UserError
from llmtrain.storage.atomic import write_atomically


@dataclass(frozen=True)
class QueuedJob:
    id: str
    state: str  # As squeue prints it, such as PENDING.
    reason: str


class Submission:
    """The `slurm/` folder of a run."""

    def __init__(self, run: Path) -> None:
        self.folder = run.absolute() / "slurm"
        self.script_file = self.folder / "job.sbatch"
        self.config_file = self.folder / "job.yaml"
        self.id_file = self.folder / "job-id"

    def submit(self, script: str, config: Config) -> str:
        """Write the script and the config, submit the script with sbatch, and return the job's id."""
        self.folder.mkdir(exist_ok=True)
        write_atomically(self.config_file, to_yaml(config, with_secrets=True).encode(), private=True)
        write_atomically(self.script_file, script.encode(errors="surrogateescape"))
        (self.folder / "requeues").unlink(missing_ok=True)
        job_id = _call("sbatch", "--parsable", str(self.script_file)).strip().rpartition("\n")[2].partition(";")[0]
        write_atomically(self.id_file, job_id.encode())
        return job_id

    def job(self) -> QueuedJob | None:
        """The run's pending or running job. Job ids are reused, so the script's path must match too."""
        with suppress(UserError, FileNotFoundError):  # Slurm may have forgotten the job, or may not be installed.
            job_id = self.id_file.read_text()
            for line in _call("squeue", "--noheader", f"--jobs={job_id}", "--format=%T|%r|%o").splitlines():
                state, reason, script = line.split("|", 2)
                if Path(script).resolve() == self.script_file.resolve():
                    return QueuedJob(job_id, state, reason)
        return None


def check(script: str) -> None:
    """Have bash and Slurm validate the script without running it."""
    _call("bash", "-n", script=script, fix="Fix slurm.setup.")
    _call("sbatch", "--test-only", script=script, fix="Check the slurm.* settings; --dry-run prints the script.")


def cancel(job: QueuedJob) -> None:
    _call("scancel", job.id)


def _call(*command: str, script: str = "", fix: str = "") -> str:
    try:
        result = subprocess.run(command, input=script, capture_output=True, text=True, errors="surrogateescape")
    except OSError as error:
        raise UserError(f"Cannot run {command[0]}: {error.strerror}. Use a login node of a Slurm cluster.") from None
    if result.returncode:
        raise UserError(f"{command[0]} refused: {result.stderr.strip()}\n{fix}".strip())
    return result.stdout
