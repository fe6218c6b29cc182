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
from llmtrain.hf.tensor_map import Parameter, Piece
from llmtrain.runtime.shards import Shard
from llmtrain.tokenizer.load import LFS_POINTER

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
FLOATS = ("F64", "F32", "F16", "BF16")
VALUES_AT_ONCE = 1 << 24


class Weights:
    def __init__(self, folder: Path, parameters: Mapping[str, Parameter]) -> None:
        """Check, by the files' headers, that they hold these parameters and no others."""
        self.parameters = parameters
        self.places: dict[str, tuple[Path, str]] = {}
        for file in weight_files(folder):
            with _opened(folder / file) as stored:
                found = {name: (folder / file, name) for name in stored.keys()}  # noqa: SIM118
            for name in sorted(found.keys() & self.places.keys()):
                if not _are_equal(first := self.places[name], found[name]):
                    raise UserError(f"{first[0].name} and {file} hold different {name}. Copy the model again.")
            self.places |= found
        if "head" not in parameters and HEAD in self.places:
            self._tie()
        wanted = {piece.name: piece for parameter in parameters.values() for piece in parameter.pieces}
        for parameter in parameters.values():
            for piece in parameter.pieces:
                self._check(piece, is_buffer=parameter.dtype is not None)
        # Old versions of `transformers` saved the rotary frequencies.
        if extra := [name for name in self.places if name not in wanted and not name.endswith("rotary_emb.inv_freq")]:
            raise UserError(f"its weights hold {extra[0]}, which the model in config.json has no place for.")

    def fill(self, shards: Mapping[str, Shard]) -> None:
        for name, shard in shards.items():
            shard.local.zero_()  # For the vocabulary's padding.
            for piece in self.parameters[name].pieces:
                self._read(piece, shard)

    def _read(self, piece: Piece, shard: Shard) -> None:
        rows, *columns = (slice(start, start + n) for start, n in zip(shard.offset, shard.local.shape, strict=True))
        first, last = torch.searchsorted(piece.rows, torch.tensor([rows.start, rows.stop])).tolist()
        if first < last and shard.local.numel():
            with self._slice(piece.name) as stored:
                values = stored[(slice(first, last), *columns)]
                shard.local[piece.rows[first:last] - rows.start] = values.to(shard.local)

    def _tie(self) -> None:
        """A tied matrix may be stored under either name, or under both."""
        if not _are_equal(self.places.setdefault(EMBEDDING, self.places[HEAD]), self.places[HEAD]):
            raise UserError(f"tie_word_embeddings is true, but {HEAD} differs from the embedding. Set it to false.")
        del self.places[HEAD]

    def _check(self, piece: Piece, *, is_buffer: bool) -> None:
        if piece.name not in self.places:
            raise UserError(f"its weights lack {piece.name}, which the model in config.json needs.")
        with self._slice(piece.name) as stored:
            shape, dtype = stored.get_shape(), stored.get_dtype()
        if tuple(shape) != piece.shape:
            raise UserError(f"{piece.name} has the shape {shape}, but config.json implies {list(piece.shape)}.")
        if dtype not in FLOATS and not is_buffer:
            raise UserError(f"{piece.name} is quantised ({dtype}). Use the model's unquantised weights.")

    @contextmanager
    def _slice(self, name: str) -> Iterator[Any]:
        """The file is opened anew each time, so that the pages that were read do not stay in this process."""
        path, key = self.places[name]
        with _opened(path) as stored:
            yield stored.get_slice(key)


def _are_equal(*places: tuple[Path, str]) -> bool:
    """Whether two stored tensors have the same values. It holds a few rows of each at a time."""
    if places[0] == places[1]:
        return True

    def read(place: tuple[Path, str], rows: slice) -> torch.Tensor:
        with _opened(place[0]) as stored:
            return cast(torch.Tensor, stored.get_slice(place[1])[rows]).float()

    with _opened(places[0][0]) as first, _opened(places[1][0]) as second:
        if (shape := first.get_slice(places[0][1]).get_shape()) != second.get_slice(places[1][1]).get_shape():
            return False
    count, step = shape[0] if shape else 0, max(1, VALUES_AT_ONCE // max(1, math.prod(shape[1:])))
    blocks = (slice(start, min(start + step, count)) for start in range(0, count, step))
    return all(torch.equal(read(places[0], rows), read(places[1], rows)) for rows in blocks)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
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
        raise UserError(f"{path.name} is damaged or cut short ({error}). Copy it again.") from None
