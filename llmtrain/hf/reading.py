"""Read a Hugging Face folder's tensors into our shards."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import torch
from safetensors import SafetensorError, safe_open

from llmtrain.errors import UserError
from llmtrain.hf.folder import weight_files
from llmtrain.hf.tensor_map import HFTensor, ParameterMap
from llmtrain.runtime.shards import Shard
from llmtrain.tokenizer.load import LFS_POINTER

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
GATE_NAMES = ".self_attn.gate_proj.", ".self_attn.g_proj."  # `transformers` loads LFM3's gate under either name.
FLOATS = ("F64", "F32", "F16", "BF16")
VALUES_PER_CHUNK = 1 << 24


class Weights:
    """The safetensors files of a Hugging Face folder, from which each rank reads its shards."""

    def __init__(self, folder: Path, parameters: Mapping[str, ParameterMap]) -> None:
        """Check that the files hold exactly these parameters."""
        self.parameters = parameters
        expected = {hf_tensor.name for parameter in parameters.values() for hf_tensor in parameter.hf_tensors}
        aliases = {name.replace(*GATE_NAMES): name for name in expected}
        self.locations: dict[str, tuple[Path, str]] = {}
        for file in weight_files(folder):
            with _open(folder / file) as stored:
                in_file = {aliases.get(name, name): (folder / file, name) for name in stored.keys()}  # noqa: SIM118
            for name in sorted(in_file.keys() & self.locations.keys()):
                if not _are_equal(first := self.locations[name], in_file[name]):
                    raise UserError(f"{first[0].name} and {file} hold different {name}. Copy the model again.")
            self.locations |= in_file
        if "head" not in parameters and HEAD in self.locations:
            self._tie()
        for parameter in parameters.values():
            for hf_tensor in parameter.hf_tensors:
                self._check(hf_tensor, is_buffer=parameter.dtype is not None)
        # Old versions of `transformers` saved the rotary frequencies.
        if extra := [
            name for name in self.locations if name not in expected and not name.endswith("rotary_emb.inv_freq")
        ]:
            raise UserError(f"its weights hold {extra[0]}, which the model in config.json does not have.")

    def fill(self, shards: Mapping[str, Shard]) -> None:
        for name, shard in shards.items():
            shard.local.zero_()  # For the vocabulary's padding.
            for hf_tensor in self.parameters[name].hf_tensors:
                self._read(hf_tensor, shard)

    def _read(self, hf_tensor: HFTensor, shard: Shard) -> None:
        rows, *columns = (slice(start, start + n) for start, n in zip(shard.offset, shard.local.shape, strict=True))
        part_start = 0
        for part_rows in hf_tensor.part_rows:
            first, last = torch.searchsorted(part_rows, torch.tensor([rows.start, rows.stop])).tolist()
            if first < last and shard.local.numel():
                with self._slice(hf_tensor.name) as stored:
                    values = stored[(slice(part_start + first, part_start + last), *columns)]
                    shard.local[part_rows[first:last] - rows.start] = values.to(shard.local)
            part_start += len(part_rows)

    def _tie(self) -> None:
        """A tied matrix may be stored under either name, or under both."""
        if not _are_equal(self.locations.setdefault(EMBEDDING, self.locations[HEAD]), self.locations[HEAD]):
            raise UserError(f"tie_word_embeddings is true, but {HEAD} differs from the embedding. Set it to false.")
        del self.locations[HEAD]

    def _check(self, hf_tensor: HFTensor, *, is_buffer: bool) -> None:
        if hf_tensor.name not in self.locations:
            raise UserError(f"its weights lack {hf_tensor.name}, which the model in config.json needs.")
        with self._slice(hf_tensor.name) as stored:
            shape, dtype = stored.get_shape(), stored.get_dtype()
        if tuple(shape) != hf_tensor.shape:
            raise UserError(f"{hf_tensor.name} has the shape {shape}, but config.json implies {list(hf_tensor.shape)}.")
        if dtype not in FLOATS and not is_buffer:
            raise UserError(f"{hf_tensor.name} is quantised ({dtype}). Use the model's unquantised weights.")

    @contextmanager
    def _slice(self, name: str) -> Iterator[Any]:
        """The file is reopened each time, so that the pages that were read do not stay mapped in memory."""
        path, key = self.locations[name]
        with _open(path) as stored:
            yield stored.get_slice(key)


def _are_equal(*locations: tuple[Path, str]) -> bool:
    """Whether two stored tensors have the same values. They are read a few rows at a time."""
    if locations[0] == locations[1]:
        return True

    def read(location: tuple[Path, str], rows: slice) -> torch.Tensor:
        with _open(location[0]) as stored:
            return cast(torch.Tensor, stored.get_slice(location[1])[rows]).float()

    with _open(locations[0][0]) as first, _open(locations[1][0]) as second:
        if (shape := first.get_slice(locations[0][1]).get_shape()) != second.get_slice(locations[1][1]).get_shape():
            return False
    count, step = shape[0] if shape else 0, max(1, VALUES_PER_CHUNK // max(1, math.prod(shape[1:])))
    chunks = (slice(start, min(start + step, count)) for start in range(0, count, step))
    return all(torch.equal(read(locations[0], rows), read(locations[1], rows)) for rows in chunks)


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as stored:
            yield stored
    except FileNotFoundError:
        raise UserError(
            f"{path.name} is missing. Only safetensors files are read, since a pickle (.bin) can run code: "
            "`save_pretrained` in transformers converts one."
        ) from None
    except OSError as error:
        raise UserError(f"cannot read {path.name}: {error}.") from None
    except SafetensorError as error:
        with path.open("rb") as file:
            if file.read(len(LFS_POINTER)) == LFS_POINTER:
                raise UserError(
                    f"{path.name} is a Git LFS pointer. Run `git lfs pull`, or give the Hub name."
                ) from None
        raise UserError(f"{path.name} is damaged or truncated ({error}). Copy it again.") from None
