"""A rank's share of the host's memory, within the limits of a container or a Slurm job."""

import os
from collections.abc import Iterator
from pathlib import Path

PROCESS = Path("/proc/self")
CGROUPS = Path("/sys/fs/cgroup")
# The file that holds the memory limit, by cgroup controller name. In cgroup v2 the controller name is empty.
LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}


def host_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // local_world_size()


def free_host_bytes() -> int:
    """This rank's share of host memory, minus its current usage. Usage and cgroup limits are known only on Linux."""
    if not (PROCESS / "cgroup").exists():
        return host_bytes()
    resident, shared = map(int, (PROCESS / "statm").read_text().split()[1:3])  # Shared pages can be evicted.
    allowed = min([host_bytes(), *(limit // local_world_size() for limit in _limits())])
    return max(0, allowed - (resident - shared) * os.sysconf("SC_PAGE_SIZE"))


def _limits() -> Iterator[int]:
    """The memory limits of this process's cgroup and its ancestors. A container sees its own cgroup as the root."""
    for line in (PROCESS / "cgroup").read_text().splitlines():
        _, controller, path = line.split(":", 2)
        if controller in LIMIT_FILES:
            group = Path(path.lstrip("/"))
            for file in (CGROUPS / controller / folder / LIMIT_FILES[controller] for folder in (group, *group.parents)):
                if os.access(file, os.R_OK) and (limit := file.read_text().strip()).isdigit():
                    yield int(limit)


def local_world_size() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))
