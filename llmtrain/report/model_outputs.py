"""Run a prompt through a run's latest checkpoint, for the report's attention maps and sample."""

import base64
import logging
from dataclasses import dataclass, field
from typing import Any

from llmtrain.errors import UserError
from llmtrain.runs.folder import RunFolder
from llmtrain.runtime.imports import large_imports

log = logging.getLogger(__name__)

PROMPT = "When the king came home from the war, he found that his"
MASKED_PROMPT = "When the king came home from the <mask>, he found that his son was gone."
MAX_BYTES_WITHOUT_PROMPT = 10**10  # The checkpoint size of about a billion parameters, with optimizer state.
SAMPLE_TOKENS = 64


@dataclass(frozen=True)
class ModelOutputs:
    why_missing: str = ""
    step: int | None = None
    prompt: str = ""
    text: str = ""
    continues: bool = True  # Otherwise `text` is the prompt with its masks filled.
    attention: list[dict[str, Any]] = field(default_factory=list)


def run_model(run: RunFolder, prompt: str | None) -> ModelOutputs:
    """Compute the attention maps and the sample on the CPU, since a run that is training needs its GPU memory."""
    if not (checkpoints := run.checkpoints()):
        return ModelOutputs("The run has no checkpoint yet.")
    try:
        if prompt is None and sum(file.stat().st_size for file in checkpoints[-1].iterdir()) > MAX_BYTES_WITHOUT_PROMPT:
            return ModelOutputs("The model is large, so it is loaded only if you give --prompt.")
        with large_imports():
            from llmtrain.inference import load

        model = load(run.path, device="cpu", dtype="fp32")
        continues = model.config.objective == "causal"
        prompt = prompt or (PROMPT if continues else MASKED_PROMPT)
        maps = model.attention(prompt)
    except (UserError, OSError) as error:  # A live run may prune the checkpoint while it is read.
        log.warning("The report has no attention maps or prompt completion for %s. %s", run.path, error)
        return ModelOutputs(str(error))
    try:
        text = model.generate(prompt, max_tokens=SAMPLE_TOKENS)
    except UserError as error:
        text, continues = f"No sample: {error}", False
    attention = [
        {
            "kind": attention_map.kind,
            "queries": attention_map.queries,
            "keys": attention_map.keys,
            "layers": attention_map.layers,
            "heads": attention_map.weights.size(1),
            # One byte per weight. The square root gives small weights more resolution.
            "roots": base64.b64encode((attention_map.weights.sqrt() * 255).round().byte().numpy().tobytes()).decode(),
        }
        for attention_map in maps
    ]
    return ModelOutputs("", model.step, prompt, text, continues, attention)
