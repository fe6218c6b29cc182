"""The sbatch script. Apart from `slurm.setup`, which is shell, every text in it is quoted."""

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
from llmtrain.data.cache import cache_root
from llmtrain.errors import UserError
from llmtrain.runtime.launcher import FIRST_PORT, PORTS

CPUS_PER_GPU = 8
MOST_GPUS_ON_A_SHARED_NODE = 4


def write_script(config: Config, folder: Path) -> str:
    """For the run in `folder`, an absolute path, as seen from the current directory."""
    if not str(folder).isprintable() or "\\" in str(folder):
        raise UserError(f"run.dir: Slurm cannot write a log under {str(folder)!r}. Choose a plainer name.")
    slurm = config.slurm
    jinja = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    jinja.filters["quote"] = lambda text: shlex.quote(str(text))
    return jinja.from_string(files(__package__).joinpath("job.sbatch.jinja").read_text()).render(
        slurm=slurm,
        directives=[" ".join(map(_for_sbatch, option)) for option in _options(slurm, folder)],
        folder=folder,
        cwd=Path.cwd(),
        container=_container(config, folder),
        python=_at_home(slurm.python or "") or ("python" if slurm.container else sys.executable),
        first_port=FIRST_PORT,
        ports=PORTS,
    )


def _options(slurm: SlurmConfig, folder: Path) -> list[list[str]]:
    """The user's come last, since of two like options sbatch takes the later."""
    shares_a_node = slurm.nodes == 1 and 0 < slurm.gpus_per_node <= MOST_GPUS_ON_A_SHARED_NODE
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
        names_memory = any(re.match(r"--mem(=|$|-per)", option[0]) for option in slurm.options())
        words += ["--exclusive"] if names_memory else ["--exclusive", "--mem=0"]
    return [[word] for word in words] + slurm.options()


def _for_sbatch(word: str) -> str:
    """sbatch reads its own lines by rules that are not quite the shell's."""
    if re.fullmatch(r"[\w@%+=:,./-]+", word):
        return word
    name, value = re.split(r"(?<==)", word, maxsplit=1) if re.match(r"--[\w-]+=", word) else ("", word)
    return name + '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'


def _container(config: Config, folder: Path) -> list[str]:
    """What goes between srun's own options and the command."""
    image, cwd = _at_home(config.slurm.container or ""), Path.cwd()
    if not image:
        return []
    needed = {cwd, folder, *map(_nearest_folder, [str(cache_root(config.data, folder)), *_local_paths(config)])}
    needed -= {Path("/")}
    outermost = [str(path) for path in sorted(needed) if needed.isdisjoint(path.parents)]
    if unfit := [path for path in outermost if re.search("[,:]", path)]:
        raise UserError(f"slurm.container: {unfit[0]} cannot be mounted, because of its comma or colon. Rename it.")
    mounts = ",".join(
        [f"{path}:{path}" for path in outermost] + list(filter(None, [_at_home(config.slurm.mounts or "")]))
    )
    if image.endswith(".sif"):
        gpus = ["--nv"] if config.slurm.gpus_per_node else []
        return ["apptainer", "exec", *gpus, f"--bind={mounts}", f"--pwd={cwd}", image]
    return [f"--container-image={image}", f"--container-mounts={mounts}", f"--container-workdir={cwd}"]


def _at_home(paths: str) -> str:
    """Expand `~/` in a path or a list of mounts, since the shell will not within quotes."""
    return re.sub(r"(?<![^,:])~(?=/)", lambda _: str(Path.home()), paths)


def _local_paths(config: Config) -> list[str]:
    paths = [config.tokenizer.path, config.train.init_from, config.train.branch_from, config.checkpoint.remote]
    paths += [*as_list(config.run.plugins), *paths_of(config.data.train), *paths_of(config.data.val)]
    return [local for path in paths if path and "://" not in (local := path.removeprefix("file://"))]


def _nearest_folder(path: str) -> Path:
    """Of a file, a pattern or a folder yet to be made. For a Hub name, that is the current directory."""
    whole = Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100
    return list(takewhile(Path.is_dir, [*reversed(whole.parents), whole]))[-1]
