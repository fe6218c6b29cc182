"""A text that is being written, as tokens."""

from collections.abc import Container
from dataclasses import dataclass, field


@dataclass(eq=False)
class Draft:
    prompt: list[int]  # What the decoder begins with.
    max_tokens: int
    stop_ids: Container[int]
    context: int
    name: str = ""  # Decides its luck.
    source: list[int] = field(default_factory=list)  # What an encoder reads.
    written: list[int] = field(default_factory=list)  # Without the token that ended it.
    ended: bool = False

    @property
    def done(self) -> bool:
        return self.ended or len(self.written) >= self.max_tokens

    @property
    def next_draw(self) -> str:
        return f"{self.name} {len(self.written)}"

    @property
    def in_view(self) -> range:
        """The tokens that the model sees. Whenever they outgrow the context, its older half is dropped."""
        length, half = len(self.prompt) + len(self.written), max(1, self.context // 2)
        return range(max(0, (length - self.context + half - 1) // half * half), length)

    def recent(self) -> list[int]:
        return (self.prompt + self.written)[self.in_view.start :]

    def add(self, token: int) -> None:
        if token in self.stop_ids:
            self.ended = True
        else:
            self.written.append(token)
