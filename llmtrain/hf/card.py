"""The model card. It will be published, so it mentions no path or data source."""

from collections.abc import Mapping

from llmtrain import __version__
from llmtrain.hf.config import HFConfig
from llmtrain.hf.folder import MODELING_CODE
from llmtrain.model.plugins import plugins_of
from llmtrain.model.size import model_size

PIPELINES = {
    "causal": ("text-generation", '"Once upon a time"'),
    "masked": ("fill-mask", 'f"Once upon a {model.tokenizer.mask_token}."'),
}
WITH_TRANSFORMERS = """```python
from transformers import pipeline

model = pipeline("{task}", model="THIS_FOLDER"{options})
print(model({text}))
```"""
WITH_CUSTOM_CODE = f"""This model's class is in `{MODELING_CODE}`, so loading it needs `trust_remote_code=True`.
It also needs a version of `transformers` that has LFM3, such as 5.27.

"""
WITH_LLMTRAIN = """{why}

```sh
llmtrain eval THIS_FOLDER data.val=TEXT{options}
```"""


def model_card(hf_config: HFConfig, dtype: str, training: Mapping[str, str]) -> str:
    model, architecture = hf_config.model, hf_config.family.architecture
    facts = {
        "Class": architecture or f"llmtrain's own, with the objective `{model.objective}`",
        "Parameters": f"{model_size(model, hf_config.vocab_size, hf_config.context).parameters:,}, in {dtype}",
        "Shape": f"width {model.dim}, {model.layers} layers, {model.heads} heads ({model.kv_heads} KV heads)",
        "Vocabulary": f"{hf_config.vocab_size + model.extra_ids:,}",
        "Context": f"{hf_config.context:,} tokens",
        **training,
    }
    header = "library_name: llmtrain"
    if architecture:
        task, text = PIPELINES[model.objective]
        header = f"library_name: transformers\npipeline_tag: {task}"
        if hf_config.family.auto_map:
            usage = WITH_CUSTOM_CODE + WITH_TRANSFORMERS.format(
                task=task, text=text, options=", trust_remote_code=True"
            )
        else:
            usage = WITH_TRANSFORMERS.format(task=task, text=text, options="")
    elif plugins := " and ".join(plugins_of(model)):
        why = f"Only llmtrain loads this model. It needs plug-in code for {plugins}, which is not in this folder:"
        usage = WITH_LLMTRAIN.format(why=why, options=" --plugin PLUGIN_FILE")
    else:
        usage = WITH_LLMTRAIN.format(why="No class of `transformers` fits this model. llmtrain loads it:", options="")
    table = "\n".join(["| | |", "|---|---|", *(f"| {name} | {value} |" for name, value in facts.items())])
    return f"---\n{header}\n---\n\n# Language model\n\nExported by llmtrain {__version__}.\n\n{table}\n\n{usage}\n"
