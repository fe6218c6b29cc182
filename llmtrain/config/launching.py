"""The settings for where a job runs and when it ends."""

import re
import shlex
from contextlib import suppress
from dataclasses import dataclass, fields

from llmtrain.config.fields import OPERATIONAL, setting
from llmtrain.storage.redaction import url_identity

SLURM_TIME = re.compile(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", re.ASCII)
# sbatch options that llmtrain needs to know, so they must be given as `slurm.*` settings.
RESERVED_OPTIONS = {
    "nodes": r"--nodes(=|$)|-N",
    "time": r"--time(=|$)|-t",
    "gpus_per_node": r"--gpus(-per-node)?(=|$)|-G",
}
WARNING_MINUTES = 5.0
MAX_SIGNAL_ADVANCE_MINUTES = 1  # Slurm may send its warning signal this much too early.


@dataclass(frozen=True)
class JobConfig:
    """The time limits of a job, which is one launch of a run."""

    minutes: float | None = setting(
        None, OPERATIONAL, "A time budget: save and stop after this many minutes.", gt=0, le=1e9
    )
    timeout_s: float = setting(
        300.0,
        OPERATIONAL,
        "End the job if a rank is unresponsive, or a step is overdue, for this many seconds.",
        ge=3,
        le=1e9,
    )
    slow_timeout_s: float = setting(
        7200.0,
        OPERATIONAL,
        "The timeout for set-up, the first step, an evaluation, a save or a wait for data.",
        ge=3,
        le=1e9,
    )


@dataclass(frozen=True)
class SlurmConfig:
    """The Slurm job that `llmtrain submit` requests."""

    nodes: int = setting(1, OPERATIONAL, "The number of nodes.", ge=1, le=10**6)
    gpus_per_node: int = setting(
        1, OPERATIONAL, "GPUs per node, with one rank each. 0 runs one CPU rank per node.", ge=0, le=1024
    )
    cpus_per_node: int | None = setting(
        None,
        OPERATIONAL,
        "CPUs per node. Unset: 8 per GPU for a single-node job with up to 4 GPUs, else whole nodes.",
        ge=1,
    )
    time: str | None = setting(
        None,
        OPERATIONAL,
        "The time limit per allocation, such as `'4:00:00'` or `2-00:00:00`. Unset: the partition's default.",
    )
    warning_minutes: float | None = setting(
        None,
        OPERATIONAL,
        "Start saving this many minutes before the time limit. Unset: 5, or a quarter of a short limit.",
        gt=0,
        le=1000,
    )
    retries: int = setting(3, OPERATIONAL, "How many times the job may requeue itself from the same checkpoint.", ge=0)
    partition: str | None = setting(None, OPERATIONAL, "The partition, or a comma-separated list.")
    account: str | None = setting(None, OPERATIONAL, "The account to charge.")
    qos: str | None = setting(None, OPERATIONAL, "The quality of service.")
    name: str | None = setting(None, OPERATIONAL, "The job's name. Unset: the run folder's name.")
    mail: str | None = setting(None, OPERATIONAL, "An email address to notify when the job ends or fails.")
    directives: str | None = setting(None, OPERATIONAL, "Extra sbatch options, such as `--constraint=h100 --mem=0`.")
    setup: str | None = setting(
        None, OPERATIONAL, "Shell commands to run before the launch, such as `module load cuda`."
    )
    container: str | None = setting(
        None, OPERATIONAL, "A container image. A `.sif` file runs with Apptainer, and anything else with Pyxis."
    )
    mounts: str | None = setting(None, OPERATIONAL, "Extra container mounts, such as `/scratch,/data:/data:ro`.")
    python: str | None = setting(
        None,
        OPERATIONAL,
        "The Python to run on the nodes. Unset: the one that runs `submit`, or `python` in a container.",
    )

    @property
    def ranks(self) -> int:
        return self.nodes * max(1, self.gpus_per_node)

    @property
    def limit_minutes(self) -> float | None:
        """`time` in minutes, or None if it is unset or unlimited. Slurm takes M, M:S, H:M:S, D-H, D-H:M, D-H:M:S."""
        if not (match := SLURM_TIME.fullmatch(self.time or "")):
            return None
        days, parts = match[1], [int(part) for part in match[2].split(":")]
        units = (60, 1, 1 / 60) if days or len(parts) == 3 else (1, 1 / 60)
        return 1440 * int(days or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False)) or None

    @property
    def warning_s(self) -> int:
        default_minutes = min(WARNING_MINUTES, (self.limit_minutes or float("inf")) / 4)
        return max(1, round(60 * (self.warning_minutes or default_minutes)))

    def options(self) -> list[list[str]]:
        """Split `directives` into options, each with its arguments."""
        options: list[list[str]] = []
        for word in shlex.split(self.directives or ""):
            if word.startswith("-"):
                options.append([])
            options[-1].append(word)
        return options

    def problems(self) -> list[str]:
        problems = [
            f"slurm.{key.name}: must be one line of plain text."
            for key in fields(self)
            if key.name not in ("setup", "directives") and not str(getattr(self, key.name)).isprintable()
        ]
        if self.time and not SLURM_TIME.fullmatch(self.time) and self.time.lower() not in ("unlimited", "infinite"):
            problems.append(f"slurm.time: expected minutes, H:MM:SS or D-HH:MM:SS, not {self.time!r}.")
        if self.warning_minutes and self.warning_minutes + MAX_SIGNAL_ADVANCE_MINUTES >= (
            self.limit_minutes or float("inf")
        ):
            problems.append("slurm.warning_minutes: leaves no time to train. Lower it, or raise slurm.time.")
        if self.container and url_identity(self.container) != self.container:
            problems.append(
                "slurm.container: contains a password. Log in to the registry with the container runtime instead."
            )
        return problems + self._directive_problems()

    def _directive_problems(self) -> list[str]:
        with suppress(ValueError, IndexError):
            if all(word.isprintable() for option in self.options() for word in option):
                return [
                    f"slurm.directives: for {option[0]}, set slurm.{key}."
                    for option in self.options()
                    for key, pattern in RESERVED_OPTIONS.items()
                    if re.match(pattern, option[0])
                ]
        return ["slurm.directives: expected options as sbatch takes them, such as `--mem=0 -C h100`."]
