import json
import os
import shutil
from dataclasses import replace

import pytest
import tokenizers
import torch
import transformers

from llmtrain.checkpoint.export import export
from llmtrain.checkpoint.models import open_model
from llmtrain.cli import main
from llmtrain.errors import UserError
from llmtrain.runs.folder import RunFolder
from tests.helpers import CPU, ROOT, PeakMemory, assert_same_bits, column, on_ranks, run, saved_tensors
from tests.hf.folders import definition, load, logits_of, no_warning, tensors_in, write_hf_model
from tests.tokenizer.texts import AWKWARD, scenes

UNUSUAL = ("model.rope.base=300", "model.rope.factor=2", "model.rope.original_context=16", "model.norm_eps=1e-3")


@pytest.fixture(scope="module")
def trained(small_run, tmp_path_factory):
    """On three ranks, so that the checkpoint's shards are uneven."""
    folder = tmp_path_factory.mktemp("private name") / "run"
    on_ranks(3, run, *small_run, *UNUSUAL, "checkpoint.every=5", f"run.dir={folder}")
    return folder


def test_transformers_loads_a_trained_run_without_a_warning_and_agrees(trained, tmp_path):
    assert main(["export", str(trained), str(tmp_path), "--dtype", "fp32"]) == 0
    with no_warning():
        reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        auto = transformers.AutoTokenizer.from_pretrained(tmp_path)
        alone = reference.generate(**auto("To", return_tensors="pt"), max_new_tokens=3)
        both = reference.generate(**auto(["To", "To be or not"], return_tensors="pt", padding=True), max_new_tokens=3)
    assert both[0, -3:].equal(alone[0, -3:])
    assert isinstance(reference, transformers.Qwen3ForCausalLM)
    assert reference.dtype == torch.float32

    tokenizer = open_model(trained).tokenizer
    for text, ids in zip(AWKWARD, tokenizer.encode(AWKWARD), strict=True):
        assert auto(text, split_special_tokens="</s>" in text).input_ids == [tokenizer.bos_id, *ids]
        assert auto.decode(ids, skip_special_tokens=True) == text
    ours = load(trained)
    assert_same_bits(
        ours.blocks["1"].attention.qkv.weight, saved_tensors(trained)["model.blocks.1.attention.qkv.weight"]
    )
    ids = torch.tensor(auto(scenes(1)[0]).input_ids[:32])
    torch.testing.assert_close(logits_of(ours, ids), reference(ids[None]).logits[0], atol=1e-5, rtol=0)
    again = open_model(tmp_path).tokenizer
    assert (again.prefix_ids, again.stop_ids) == (tokenizer.prefix_ids, tokenizer.stop_ids)


def test_the_default_is_bf16_and_shards_hold_the_same_tensors(trained, tmp_path):
    for name, options in {"one": (), "many": ("--shard-gb", "2e-5"), "exact": ("--dtype", "float32")}.items():
        assert main(["export", str(trained), str(tmp_path / name), *options]) == 0
    rounded = {name: tensor.bfloat16() for name, tensor in tensors_in(tmp_path / "exact").items()}
    assert_same_bits(tensors_in(tmp_path / "one"), rounded)
    assert len(list((tmp_path / "many").glob("model-*"))) > 2
    with no_warning():
        assert_same_bits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "many").state_dict(), rounded)
    modes = {path.stat().st_mode for path in (tmp_path / "many").iterdir()}
    assert len(modes) == 1


def test_an_export_holds_less_than_two_files_in_memory(tmp_path):
    write_hf_model(tmp_path / "in", num_hidden_layers=24)
    held, limit = [], 100_000

    def fill(shards):
        held.append(sum(size for storage, size in memory.alive.items() if storage.device.type == "cpu"))
        for shard in shards.values():
            shard.local.zero_()

    stored = replace(open_model(tmp_path / "in"), fill=fill)
    with PeakMemory() as memory:
        export(stored, tmp_path / "out", torch.float32, shard_bytes=limit)
    assert len(list((tmp_path / "out").glob("model-*"))) > 7
    assert limit / 2 < max(held) < 2 * limit


def test_the_card_has_the_runs_figures_and_no_file_has_a_path(trained, tmp_path):
    export(open_model(trained), tmp_path, torch.bfloat16)
    card = (tmp_path / "README.md").read_text()
    assert f"| Validation loss | {column(trained, 'val/loss')[-1]:.3f} |" in card
    assert "2,240 tokens in 10 steps" in card
    for path in tmp_path.iterdir():
        for private in (b"private name", b"small run", b"train.jsonl", os.fsencode(tmp_path.parent)):
            assert private not in path.read_bytes()


def test_only_force_overwrites_and_it_replaces_only_the_model(trained, tmp_path):
    stored = open_model(trained)
    export(stored, tmp_path, torch.float32, shard_bytes=20_000)
    (tmp_path / "notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(UserError, match="--force"):
        export(stored, tmp_path, torch.bfloat16)
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}

    export(stored, tmp_path, torch.bfloat16, replace=True)
    assert [path.name for path in tmp_path.glob("model*")] == ["model.safetensors"]
    assert (tmp_path / "notes.txt").read_text() == "mine"
    for source, out in ((stored, trained), (stored, stored.path), (open_model(tmp_path), tmp_path)):
        with pytest.raises(UserError, match="folder of its own"):
            export(source, out, torch.bfloat16, replace=True)


def test_a_failed_export_leaves_the_folder_unchanged(trained, tmp_path):
    stored = open_model(trained)
    export(stored, tmp_path / "old", torch.bfloat16)
    before = {path: path.read_bytes() for path in (tmp_path / "old").iterdir()}
    huge = replace(stored, fill=lambda shards: [shard.local.copy_(torch.tensor(1e6)) for shard in shards.values()])
    for name in ("old", "new"):
        with pytest.raises(UserError, match="--dtype bf16"):
            export(huge, tmp_path / name, torch.float16, replace=True)
    assert before == {path: path.read_bytes() for path in tmp_path.glob("*/*")}
    assert not (tmp_path / "new").exists()
    for out, message in (("old/config.json", "is a file"), ("old/config.json/new", "Cannot write")):
        with pytest.raises(UserError, match=message):
            export(stored, tmp_path / out, torch.bfloat16)


def test_a_damaged_checkpoint_is_never_exported_and_the_run_is_left_as_it_is(trained, tmp_path, caplog):
    *_, older, newest = RunFolder(shutil.copytree(trained, tmp_path / "run")).checkpoints()
    content = bytearray((newest / "rank-00001.safetensors").read_bytes())
    content[-1] ^= 1
    (newest / "rank-00001.safetensors").write_bytes(content)
    with pytest.raises(UserError, match=r"rank-00001\.safetensors does not match"):
        open_model(newest)
    assert open_model(tmp_path / "run").path == older
    assert "step-00000010 is damaged" in caplog.text
    assert newest.exists()


def test_a_checkpoint_pruned_during_an_export_is_an_error(trained, tmp_path):
    stored = open_model(shutil.copytree(trained, tmp_path / "run"))
    shutil.rmtree(stored.path)
    with pytest.raises(UserError, match="deleted while it was being read"):
        export(stored, tmp_path / "out", torch.bfloat16)
    assert not (tmp_path / "out").exists()


def test_a_checkpoint_of_format_1_exports(tmp_path):
    run = ROOT / "tests/checkpoint/format1/run"
    export(open_model(run), tmp_path, torch.float32)
    assert_same_bits(load(tmp_path).state_dict(), load(run).state_dict())


def test_a_large_tokenizer_json_keeps_its_last_id_from_training_to_transformers(small_run, tmp_path):
    """The model is a Mistral with tied embeddings, since `transformers` can warn about a Mistral's large vocabulary."""
    content = json.loads(definition())
    vocabulary = content["model"]["vocab"]
    vocabulary |= {f"<{index}>": index for index in range(len(vocabulary), 128_255)} | {"zq": 128_255}
    content["model"]["merges"].insert(0, ["z", "q"])
    large = tokenizers.Tokenizer.from_str(json.dumps(content))
    large.enable_truncation(3)
    large.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "<Z>"}')
    (tmp_path / "text.jsonl").write_text("\n".join(json.dumps({"text": f"zq,zq,zq {n}"}) for n in range(99)))
    shape = ("model.dim=8", "model.heads=2", "model.tie_embeddings=true", "model.qk_norm=false", "model.window=4")
    data = (f"data.train={tmp_path}/text.jsonl", "data.val=null", f"tokenizer.path={tmp_path}/tokenizer.json")
    run(CPU, *small_run, *shape, *data, "train.batch_tokens=32", "train.steps=4", f"run.dir={tmp_path}/run")

    export(open_model(tmp_path / "run"), out := tmp_path / "out", torch.float32)
    with no_warning():
        reference = transformers.AutoModelForCausalLM.from_pretrained(out)
        ids = transformers.AutoTokenizer.from_pretrained(out)("zq,zq, <Z>", split_special_tokens=True).input_ids
    assert ids == [1, *open_model(tmp_path / "run").tokenizer.encode(["zq,zq, <Z>"])[0]]
    assert (ids[1], ids.count(1)) == (128_255, 1)
    assert reference.lm_head.weight is reference.model.embed_tokens.weight
    assert "lm_head.weight" not in tensors_in(out)
    assert reference(torch.tensor([ids[:3]])).logits[0, -1].topk(20).indices.eq(128_255).any()
