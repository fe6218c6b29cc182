"""Records of the settings and data files that changed between a checkpoint and its resume."""

from typing import Any, Literal

import msgspec


class SettingChange(msgspec.Struct, frozen=True, tag="setting"):
    key: str  # Such as "optim.lr" or "data.train.web.weight".
    old: Any
    new: Any

    def __str__(self) -> str:
        return f"{self.key}: {as_json(self.old)} -> {as_json(self.new)}"


class FileChange(msgspec.Struct, frozen=True, tag="file"):
    key: str  # The source's key, such as "data.train.web".
    file: str  # The file's name within the source.
    action: Literal["repaired", "edited", "removed", "skipped"]

    def __str__(self) -> str:
        return f"{self.key}: {self.file} was {self.action}"


Change = SettingChange | FileChange


def as_json(value: Any) -> str:
    return msgspec.json.encode(value).decode()
