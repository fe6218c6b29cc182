"""Under plain `srun`, set the environment variables that torchrun would set."""

import os
import re
import subprocess
from contextlib import suppress

FIRST_PORT, NUM_PORTS = 20000, 10000  # Below Linux's range of ephemeral ports.


def set_env_from_srun() -> None:
    env = os.environ
    # Do nothing under torchrun, in a batch script, in a single-task step, or in an interactive `srun --pty` shell.
    if "WORLD_SIZE" in env or "SLURM_PTY_PORT" in env or int(env.get("SLURM_STEP_NUM_TASKS", 1)) == 1:
        return
    sees_one_gpu = len(env.get("CUDA_VISIBLE_DEVICES", "all,").split(",")) == 1  # As with --gpus-per-task=1.
    env.update(
        RANK=env["SLURM_PROCID"],
        WORLD_SIZE=env["SLURM_STEP_NUM_TASKS"],
        LOCAL_RANK="0" if sees_one_gpu else env["SLURM_LOCALID"],
        LOCAL_WORLD_SIZE=str(_tasks_by_node(env["SLURM_STEP_TASKS_PER_NODE"])[int(env["SLURM_NODEID"])]),
    )
    env.setdefault(
        "MASTER_PORT", str(FIRST_PORT + (int(env["SLURM_JOB_ID"]) + 101 * int(env["SLURM_STEP_ID"])) % NUM_PORTS)
    )
    if "MASTER_ADDR" not in env:
        env["MASTER_ADDR"] = _address(_first_node(env["SLURM_STEP_NODELIST"]))


def _tasks_by_node(counts: str) -> list[int]:
    """Expand a Slurm list such as `8(x3),4`."""
    return [int(tasks) for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", counts) for _ in range(int(nodes or 1))]


def _first_node(nodes: str) -> str:
    """The first name in a Slurm list such as `gpu[07-09,12],cpu1`."""
    return re.sub(r"\[(\w+)[^]]*]", r"\1", nodes).partition(",")[0]


def _address(node: str) -> str:
    """A node's address according to Slurm, since its name may not resolve. Without scontrol, return the name."""
    with suppress(OSError):
        output = subprocess.run(["scontrol", "show", "node", node], capture_output=True, text=True).stdout
        if match := re.search(r"\bNodeAddr=(\S+)", output):
            return match[1]
    return node
