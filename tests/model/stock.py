"""The same model in `transformers`, through the tensor map that import and export use."""

from transformers import AutoConfig

from llmtrain.hf.config import HFConfig, family_of, write_config
from llmtrain.hf.tensor_map import parameters


def stock_config(model, vocab_size):
    return AutoConfig.for_model(**write_config(HFConfig(family_of(model), model, vocab_size, 2048)))


def stock_tensors(model, value):
    """`value(parameter)` for each of our parameters, under the names and in the layout of a Hugging Face folder."""
    return {
        each.name: value(model.get_parameter(name))[each.rows]
        for name, parameter in parameters(model, family_of(model.config)).items()
        for each in parameter.hf_tensors
    }
