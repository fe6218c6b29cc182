"""The model card. It is made to be published, so it names no file, folder or source of text."""

from collections.abc import Mapping

from llmtrain import __version__
from llmtrain.hf.config import Described
from llmtrain.model.size import model_size

USES = {
    "causal": ("text-generation", '"Once upon a time"'),
    "masked": ("fill-mask", 'f"Once upon a {model.tokenizer.mask_token}."'),
}
WITH_TRANSFORMERS = """```python
from transformers import pipeline

model = pipeline("{task}", model="THIS_FOLDER")
print(model({text}))
```"""
WITH_LLMTRAIN = """No class of `transformers` fits this model. llmtrain loads it:

```sh
llmtrain eval THIS_FOLDER data.val=TEXT
```"""


def model_card(described: Described, dtype: str, training: Mapping[str, str]) -> str:
    model, architecture = described.model, described.family.architecture
    facts = {
        "Class": architecture or f"llmtrain's own, with the objective `{model.objective}`",
        "Parameters": f"{model_size(model, described.vocab_size, described.context).parameters:,}, in {dtype}",
        "Shape": f"width {model.dim}, {model.layers} layers, {model.heads} heads ({model.kv_heads} of keys and values)",
        "Vocabulary": f"{described.vocab_size + model.extra_ids:,}",
        "Context": f"{described.context:,} tokens",
        **training,
    }
    header, use = "library_name: llmtrain", WITH_LLMTRAIN
    if architecture:
        task, text = USES[model.objective]
        header, use = (
            f"library_name: transformers\npipeline_tag: {task}",
            WITH_TRANSFORMERS.format(task=task, text=text),
        )
    table = "\n".join(["| | |", "|---|---|", *(f"| {name} | {value} |" for name, value in facts.items())])
    return f"---\n{header}\n---\n\n# Language model\n\nExported by llmtrain {__version__}.\n\n{table}\n\n{use}\n"
