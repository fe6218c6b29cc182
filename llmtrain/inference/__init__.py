"""Load a model, to generate text or to score it."""

from llmtrain.inference.language_model import Completion, LanguageModel, load
from llmtrain.inference.likelihood import LogLikelihood
from llmtrain.inference.sampling import Sampling

__all__ = ["Completion", "LanguageModel", "LogLikelihood", "Sampling", "load"]
