"""Evaluate a stored model, without a run or an optimizer."""

import logging
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from llmtrain.checkpoint.models import StoredModel, open_model
from llmtrain.config.compose import PRESETS, compose
from llmtrain.config.monitoring import EvalConfig
from llmtrain.config.parallel import layout_of
from llmtrain.config.schema import Config
from llmtrain.config.validate import validated
from llmtrain.data import ValidationSet, load_corpus, validation_sets
from llmtrain.data.corpus.pin import validation_corpus, with_files_skipped
from llmtrain.errors import UserError
from llmtrain.parallel.mesh import make_mesh
from llmtrain.runs.folder import LISTING_FILE, RunFolder
from llmtrain.runtime.device import compute_dtype
from llmtrain.runtime.world import World
from llmtrain.step.build import build, weights
from llmtrain.step.settings import RuntimeSettings
from llmtrain.training.auto_settings import choose_attention
from llmtrain.training.evaluate import Score, score
from llmtrain.training.resume.pretrained import with_stored_model

log = logging.getLogger(__name__)

MICRO_BATCH_TOKENS = 4096


def evaluate_stored(name: str, user_config: Config, world: World) -> dict[str, Score]:
    """Return a score per source. For a run, the defaults are its context length and its validation set."""
    stored = open_model(name, world)
    config = world.on_rank_zero(lambda: _settings(stored, user_config))
    layout_of(config.parallel, world.size, config.model)  # Report a bad layout before any text is read.
    sets = world.on_rank_zero(lambda: _validation_sets(stored, config))

    size = config.train.micro_batch_size or max(1, MICRO_BATCH_TOKENS // config.data.seq_len)
    dtype = world.on_rank_zero(lambda: compute_dtype(config.train.precision, world.device))
    attention = choose_attention(config.model, dtype, world)
    runtime = RuntimeSettings(
        "", attention, "none", size, dtype, compile=False, accumulation_steps=1, cuda_graphs=False
    )
    model = build(config, make_mesh(config.parallel, world), runtime, world.device, parameter_dtype=dtype)
    world.on_all_ranks(lambda: stored.fill(weights(model)))
    return {
        source: score(model, validation, config, size, stored.tokenizer.bos_id, world)
        for source, validation in sets.items()
    }


def _settings(stored: StoredModel, user_config: Config) -> Config:
    if saved := stored.state.get("settings"):
        user_config = replace(
            user_config, data=replace(user_config.data, seq_len=user_config.data.seq_len or saved["data.seq_len"])
        )
    if stored.state and not user_config.data.val and (file := RunFolder.containing(stored.path).config_file).exists():
        run_config = compose(file=file, folder=PRESETS)  # To evaluate on the same tokens as the run did.
        data = replace(user_config.data, skip_bad_rows=user_config.data.skip_bad_rows or run_config.data.skip_bad_rows)
        user_config = replace(
            user_config,
            data=data,
            eval=run_config.eval if user_config.eval.tokens == EvalConfig.tokens else user_config.eval,
        )
    return validated(with_stored_model(stored, user_config))


def _validation_sets(stored: StoredModel, config: Config) -> dict[str, ValidationSet]:
    run, data, limit = RunFolder.containing(stored.path).path, config.data, config.eval.tokens
    with TemporaryDirectory() as scratch:
        folder = Path(scratch) / "run"  # The token cache goes next to it, unless data.cache_dir is set.
        if data.val:
            corpus = validation_corpus(data, folder)
        elif stored.state and (run / LISTING_FILE).exists():
            corpus = with_files_skipped(load_corpus(data, run), data)
        else:
            raise UserError("data.val: is not set, and this model has no run to take it from. Add data.val=FILE.")
        sets = validation_sets(corpus, stored.tokenizer, data, folder, limit)
    if any(sum(len(row.tokens) for row in validation.rows) >= limit for validation in sets.values()):
        log.info(f"Evaluating on at most {limit:,} tokens per source. Raise eval.tokens for more.")
    return sets
