"""The same model in `transformers`, through the tensor map that import and export use."""

from transformers import AutoConfig

from llmtrain.hf.config import HFConfig, family_of, write_config
from llmtrain.hf.reading import GATE_NAMES
from llmtrain.hf.tensor_map import parameters


def stock_config(model, vocab_size):
    config = write_config(HFConfig(family_of(model), model, vocab_size, 2048))
    return AutoConfig.for_model(**config, pad_token_id=None, bos_token_id=None, eos_token_id=None)


def stock_tensors(model, value):
    """`value(parameter)` for each of our parameters, under the names and in the layout of the `transformers` model."""
    return {
        each.name.replace(*GATE_NAMES): value(model.get_parameter(name))[each.rows]
        for name, parameter in parameters(model, family_of(model.config)).items()
        for each in parameter.hf_tensors
    }
