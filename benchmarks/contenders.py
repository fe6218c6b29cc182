"""One contender of `throughput.py`: it warms up, then times a round for each line on its input."""

import itertools
import json
import os
import sys
import time
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))


class Shape(NamedTuple):
    dim: int
    layers: int
    heads: int
    kv_heads: int
    ffn_dim: int
    vocab_size: int
    seq_len: int
    rows: int  # A step.
    micro_rows: int  # A pass, for all contenders: they share the card's memory.


SHAPES = {
    "benchmark": Shape(256, 4, 4, 4, 768, 4096, 256, 16, 16),
    "long": Shape(256, 4, 4, 4, 768, 4096, 2048, 2, 2),
    "125m": Shape(768, 12, 6, 2, 2048, 50304, 1024, 256, 32),
    "1b": Shape(2048, 20, 16, 4, 5632, 32768, 4096, 32, 2),
}
DOCUMENT_TOKENS = 2048  # The mean, as in the benchmark corpus. At a longer context it is four contexts.
WARM_UP_STEPS = 3


def llmtrain_step(shape, device, precision, settings):
    import numpy as np

    from llmtrain.config.compose import compose
    from llmtrain.config.derive import derive_recipe, derive_shape
    from llmtrain.data.rows import Row
    from llmtrain.runtime.world import World
    from llmtrain.training.choices import choose
    from llmtrain.training.step import Stepper

    config = compose(
        *(f"model.{key}={getattr(shape, key)}" for key in ("dim", "layers", "heads", "kv_heads", "ffn_dim")),
        f"data.seq_len={shape.seq_len}",
        f"train.batch_tokens={shape.rows * shape.seq_len}",
        f"train.micro_batch_size={shape.micro_rows}",
        f"train.precision={precision}",
        "train.steps=100000",
        "data.train=unused",
        *settings,
    )
    config, world = derive_recipe(derive_shape(config, 0), shape.vocab_size, 10**12), World(device)
    stepper = Stepper(config, None, choose(config, config.train.steps, world), 0, world)
    random, count = np.random.default_rng(0), itertools.count(1)

    def row():
        ends = np.flatnonzero(random.random(shape.seq_len - 1) < 1 / max(DOCUMENT_TOKENS, 4 * shape.seq_len)) + 1
        return Row(random.integers(shape.vocab_size, size=shape.seq_len), np.diff([0, *ends, shape.seq_len]), None)

    batches = itertools.cycle([[row() for _ in range(shape.rows)] for _ in range(32)])
    return lambda: stepper.step(next(batches), next(count), config.train.steps), config


def transformers_loss(shape):
    from transformers import AttentionInterface, LlamaConfig, LlamaForCausalLM
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    # Compiled, its own "sdpa" builds a dense mask, which rules out the flash kernel. Under another name it builds none.
    AttentionInterface.register("causal", sdpa_attention_forward)
    config = LlamaConfig(
        hidden_size=shape.dim,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        intermediate_size=shape.ffn_dim,
        vocab_size=shape.vocab_size,
        max_position_embeddings=shape.seq_len,
        use_cache=False,
        attn_implementation="causal",
    )
    model = LlamaForCausalLM(config)
    return model, lambda tokens: model(input_ids=tokens, labels=tokens).loss


def litgpt_loss(shape):
    from litgpt import GPT, Config
    from litgpt.utils import chunked_cross_entropy

    config = Config(
        n_embd=shape.dim,
        n_layer=shape.layers,
        n_head=shape.heads,
        n_query_groups=shape.kv_heads,
        intermediate_size=shape.ffn_dim,
        padded_vocab_size=shape.vocab_size,
        block_size=shape.seq_len,
        rotary_percentage=1.0,
        parallel_residual=False,
        bias=False,
        norm_class_name="RMSNorm",
        mlp_class_name="LLaMAMLP",
    )
    model = GPT(config)
    model.apply(model._init_weights)
    # Unchunked and inside the compiled graph, which is faster than litgpt's own script.
    return model, lambda tokens: chunked_cross_entropy(model(tokens), tokens.roll(-1, 1), chunk_size=0)


def peer_step(name, shape, device, dtype):
    import torch

    peer, _, option = name.partition("+")
    with device:
        model, loss = {"transformers": transformers_loss, "litgpt": litgpt_loss}[peer](shape)
    loss = torch.compile(loss, mode="reduce-overhead" if option == "graphs" else None, dynamic=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, betas=(0.9, 0.95), fused=True)
    batches = itertools.cycle(torch.randint(shape.vocab_size, (32, shape.rows, shape.seq_len), device=device))

    def step():
        torch.compiler.cudagraph_mark_step_begin()
        for tokens in next(batches).split(shape.micro_rows):
            with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
                mean = loss(tokens)
            (mean * (shape.micro_rows / shape.rows)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return step


def main(name, shape_name, precision, *settings):
    import torch

    from llmtrain.runtime.device import claim_device, compute_dtype, device_name, peak_flops, peak_memory_bytes

    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Whatever a library prints stays out of the answers.
    # On a CPU, llmtrain tunes the allocator as it claims the device. The peers do not, unless it is lent to them.
    tuned = name == "llmtrain" or name.endswith("+malloc") or torch.cuda.is_available()
    shape, device = SHAPES[shape_name], claim_device() if tuned else torch.device("cpu")
    dtype = compute_dtype(precision, device)
    if name == "llmtrain":
        step, config = llmtrain_step(shape, device, precision, settings)
    else:
        step = peer_step(name, shape, device, dtype)

    def run(steps):
        began = time.perf_counter()
        for _ in range(steps):
            report = step()
        if device.type == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - began) / steps, report

    def answer(**facts):
        torch.cuda.empty_cache()  # The next contender needs the room.
        print(json.dumps(facts | {"peak_gib": peak_memory_bytes(device) / 2**30}), file=answers)

    run(WARM_UP_STEPS)
    answer(device=device_name(device), precision=str(dtype).removeprefix("torch."), torch=torch.__version__)
    for seconds in sys.stdin:
        pace, _ = run(1)  # Not counted: it takes the memory back.
        pace, report = run(max(2, round(float(seconds) / pace)))
        speed, facts = shape.rows * shape.seq_len / pace, {}
        if name == "llmtrain" and (peak := peak_flops(device_name(device), dtype)):
            from llmtrain.config.size import training_flops

            facts["mfu"] = (
                training_flops(config.model, shape.vocab_size, speed, speed * report["attended"].item()) / peak
            )
        answer(tokens_per_s=speed, **facts)


if __name__ == "__main__":
    main(*sys.argv[1:])
