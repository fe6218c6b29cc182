"""Generate the sbatch script. Every user value in it is quoted, except `slurm.setup`, which is shell code."""

import os
import re
import shlex
import sys
from importlib.resources import files
from itertools import takewhile
from pathlib import Path

import jinja2

from llmtrain.config.data import paths_of
from llmtrain.config.fields import as_list
from llmtrain.config.launching import SlurmConfig
from llmtrain.config.schema import Config
from llmtrain.data.token_cache import cache_root
from llmtrain.errors import UserError
from llmtrain.runtime.launcher import FIRST_PORT, NUM_PORTS

CPUS_PER_GPU = 8
MAX_GPUS_ON_SHARED_NODE = 4


def write_script(config: Config, folder: Path) -> str:
    """The script for the run in `folder`, an absolute path. The job will run in the current directory."""
    if not str(folder).isprintable() or "\\" in str(folder):
        raise UserError(f"run.dir: Slurm cannot write a log under {str(folder)!r}. Choose a simpler name.")
    slurm = config.slurm
    jinja = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    jinja.filters["quote"] = lambda text: shlex.quote(str(text))
    return jinja.from_string(files(__package__).joinpath("job.sbatch.jinja").read_text()).render(
        slurm=slurm,
        directives=[" ".join(map(_sbatch_quote, option)) for option in _options(slurm, folder)],
        folder=folder,
        cwd=Path.cwd(),
        container=_container(config, folder),
        python=_expand_home(slurm.python or "") or ("python" if slurm.container else sys.executable),
        first_port=FIRST_PORT,
        num_ports=NUM_PORTS,
    )


def _options(slurm: SlurmConfig, folder: Path) -> list[list[str]]:
    """The `#SBATCH` options. The user's come last, because sbatch uses the last value of a repeated option."""
    shares_a_node = slurm.nodes == 1 and 0 < slurm.gpus_per_node <= MAX_GPUS_ON_SHARED_NODE
    cpus = slurm.cpus_per_node or (CPUS_PER_GPU * slurm.gpus_per_node if shares_a_node else None)
    values = {
        "job-name": slurm.name or folder.name,
        "nodes": slurm.nodes,
        "ntasks-per-node": 1,
        "gpus-per-node": slurm.gpus_per_node,
        "cpus-per-task": cpus,
        "time": slurm.time,
        "partition": slurm.partition,
        "account": slurm.account,
        "qos": slurm.qos,
        "mail-user": slurm.mail,
        "mail-type": slurm.mail and "END,FAIL",
        "output": f"{str(folder).replace('%', '%%')}/slurm/%j.log",
        "open-mode": "append",
        "signal": f"B:USR1@{slurm.warning_s}",
    }
    words = [f"--{name}={value}" for name, value in values.items() if value] + ["--requeue"]
    if not cpus:
        sets_memory = any(re.match(r"--mem(=|$|-per)", option[0]) for option in slurm.options())
        words += ["--exclusive"] if sets_memory else ["--exclusive", "--mem=0"]
    return [[word] for word in words] + slurm.options()


def _sbatch_quote(word: str) -> str:
    """Quote a word for an `#SBATCH` line, whose quoting rules differ slightly from the shell's."""
    if re.fullmatch(r"[\w@%+=:,./-]+", word):
        return word
    name, value = re.split(r"(?<==)", word, maxsplit=1) if re.match(r"--[\w-]+=", word) else ("", word)
    return name + '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'


def _container(config: Config, folder: Path) -> list[str]:
    """The arguments to put between srun's options and the command, so that the command runs in a container."""
    image, cwd = _expand_home(config.slurm.container or ""), Path.cwd()
    if not image:
        return []
    folders_to_mount = {
        cwd,
        folder,
        *map(_nearest_folder, [str(cache_root(config.data, folder)), *_local_paths(config)]),
    }
    folders_to_mount -= {Path("/")}
    outermost = [str(path) for path in sorted(folders_to_mount) if folders_to_mount.isdisjoint(path.parents)]
    if unmountable := [path for path in outermost if re.search("[,:]", path)]:
        raise UserError(
            f"slurm.container: {unmountable[0]} cannot be mounted, because of its comma or colon. Rename it."
        )
    mounts = ",".join(
        [f"{path}:{path}" for path in outermost] + list(filter(None, [_expand_home(config.slurm.mounts or "")]))
    )
    if image.endswith(".sif"):
        gpus = ["--nv"] if config.slurm.gpus_per_node else []
        return ["apptainer", "exec", *gpus, f"--bind={mounts}", f"--pwd={cwd}", image]
    return [f"--container-image={image}", f"--container-mounts={mounts}", f"--container-workdir={cwd}"]


def _expand_home(paths: str) -> str:
    """Expand `~/` in a path or a list of mounts. The shell does not expand it inside quotes."""
    return re.sub(r"(?<![^,:])~(?=/)", lambda _: str(Path.home()), paths)


def _local_paths(config: Config) -> list[str]:
    paths = [config.tokenizer.path, config.train.init_from, config.train.branch_from, config.checkpoint.remote]
    paths += [*as_list(config.run.plugins), *paths_of(config.data.train), *paths_of(config.data.val)]
    return [local for path in paths if path and "://" not in (local := path.removeprefix("file://"))]


def _nearest_folder(path: str) -> Path:
    """The deepest existing folder in `path`, which may be a file, a glob or a folder that is not yet created.

    For a Hub name, this is the current directory.
    """
    absolute = Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100
    return list(takewhile(Path.is_dir, [*reversed(absolute.parents), absolute]))[-1]
