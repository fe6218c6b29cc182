"""Run a nanochat checkout's own `scripts/base_train.py` on the benchmark's tokens. Written for commit 92d63d4.

The script brings its model, initialisation, optimizer, schedules, scaling rules and training loop. Its tokenizer and
data loader are replaced, and its evaluations and checkpoints are turned off.
"""

import os
import runpy
import sys
from collections import defaultdict
from types import SimpleNamespace
from unittest import mock

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

UNUSED_MODULES = ("wandb", "nanochat.checkpoint_manager", "nanochat.engine", "nanochat.loss_eval", "scripts.base_eval")


def train_nanochat(checkout, shape, timer, batches, precision, lr_scale, seed, options):
    """Return the trained model, and a function from token ids to logits. `options` go to the script."""
    os.environ["NANOCHAT_DTYPE"] = {"bf16": "bfloat16", "fp32": "float32"}[precision]
    sys.path.insert(0, str(checkout))
    from nanochat import flash_attention, gpt

    _match_flops(gpt, shape)
    _scale_learning_rates(gpt, lr_scale)
    sys.modules.update({name: mock.Mock() for name in UNUSED_MODULES} | _data_modules(shape, batches, seed))
    register_optimizer_step_post_hook(lambda *_: timer.step_done())
    script = checkout / "scripts/base_train.py"
    sys.argv = [
        str(script),
        f"--device-type={timer.device.type}",
        f"--depth={shape.layers}",
        f"--aspect-ratio={shape.dim // shape.layers}",  # The script rounds the width up to a whole head.
        f"--head-dim={shape.dim // shape.heads}",
        f"--max-seq-len={shape.seq_len}",
        f"--device-batch-size={shape.micro_rows}",
        f"--total-batch-size={shape.batch_tokens}",
        f"--num-iterations={timer.steps}",
        *(f"--{name}-every=-1" for name in ("eval", "core-metric", "sample")),
        # As nanochat advises: without flash-attn 3, its sliding windows are slower than full attention.
        *([] if flash_attention.USE_FA3 else ["--window-pattern=L"]),
        *options,
    ]
    variables = runpy.run_path(str(script))
    model = variables["orig_model"]

    def logits(tokens):
        with variables["disable_fp8"](model):  # As in its own evaluation.
            return model(tokens)

    return model, logits


def _match_flops(gpt, shape):
    """The script has no options for KV heads or the feed-forward width, so set them in the model's constructor."""
    construct = gpt.GPT.__init__

    def construct_matched(model, config):
        if (config.n_layer, config.n_embd) != (shape.layers, shape.dim):  # The reference model of its scaling rules.
            construct(model, config)
            return
        config.n_kv_head = shape.kv_heads
        construct(model, config)
        width = 3 * shape.ffn_dim // 2  # It has two matrices, where SwiGLU has three.
        for block in model.transformer.h:
            block.mlp.c_fc = gpt.Linear(shape.dim, width, bias=False)
            block.mlp.c_proj = gpt.Linear(width, shape.dim, bias=False)

    gpt.GPT.__init__ = construct_matched


def _scale_learning_rates(gpt, scale):
    """Multiply the learning rates that the script derives."""
    set_up = gpt.GPT.setup_optimizer

    def set_up_scaled(model, **options):
        return set_up(model, **{key: scale * value if key.endswith("_lr") else value for key, value in options.items()})

    gpt.GPT.setup_optimizer = set_up_scaled


def _data_modules(shape, batches, seed):
    def get_tokenizer():
        torch.manual_seed(seed)  # The script has just set a fixed seed, and builds the model next.
        return SimpleNamespace(get_vocab_size=lambda: shape.vocab_size)

    def loader(*_, **__):
        position = defaultdict(int)  # The script only prints it.
        for rows in batches:
            yield (batch := (rows[:, :-1].contiguous(), rows[:, 1:].contiguous(), position))
        yield batch  # The script prefetches one more than it uses.

    return {
        "nanochat.tokenizer": mock.Mock(get_tokenizer=get_tokenizer),
        "nanochat.dataloader": mock.Mock(tokenizing_distributed_data_loader_with_state_bos_bestfit=loader),
    }
