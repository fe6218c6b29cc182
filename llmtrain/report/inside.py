"""What a run's newest weights make of a prompt."""

import base64
from dataclasses import dataclass, field
from typing import Any

from llmtrain.errors import UserError
from llmtrain.runs.folder import RunFolder
from llmtrain.runtime.imports import large_imports

PROMPT = "When the king came home from the war, he found that his"
PROMPT_WITH_A_BLANK = "When the king came home from the <mask>, he found that his son was gone."
LARGEST_UNASKED_BYTES = 10**10  # Of a checkpoint, optimizer included: about a billion parameters.
SAMPLE_TOKENS = 64


@dataclass(frozen=True)
class Inside:
    absent: str = ""  # Why there is nothing to show.
    step: int | None = None
    prompt: str = ""
    text: str = ""
    continues: bool = True  # Otherwise `text` is the prompt with its blanks filled.
    attention: list[dict[str, Any]] = field(default_factory=list)


def look_inside(run: RunFolder, prompt: str | None) -> Inside:
    """On the CPU, since a live run needs all of its GPU."""
    if not (checkpoints := run.checkpoints()):
        return Inside("The run has no checkpoint yet.")
    try:
        if prompt is None and sum(file.stat().st_size for file in checkpoints[-1].iterdir()) > LARGEST_UNASKED_BYTES:
            return Inside("The model is large, so it is loaded only for a --prompt.")
        with large_imports():
            from llmtrain.inference import load

        model = load(run.path, device="cpu", dtype="fp32")
        continues = model.config.objective == "causal"
        prompt = prompt or (PROMPT if continues else PROMPT_WITH_A_BLANK)
        maps = model.attention(prompt)
    except (UserError, OSError) as error:  # A live run may prune the checkpoint while it is read.
        return Inside(str(error))
    try:
        text = model.generate(prompt, max_tokens=SAMPLE_TOKENS)
    except UserError as error:
        text, continues = f"No sample: {error}", False
    attention = [
        {
            "kind": each.kind,
            "queries": each.queries,
            "keys": each.keys,
            "layers": each.weights.size(0),
            "heads": each.weights.size(1),
            # A byte each. The square root keeps small weights apart.
            "roots": base64.b64encode((each.weights.sqrt() * 255).round().byte().numpy().tobytes()).decode(),
        }
        for each in maps
    ]
    return Inside("", model.step, prompt, text, continues, attention)
