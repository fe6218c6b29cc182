"""A model's source, its training and its export give the same ids."""

import json
import shutil

import pytest
import sentencepiece
import tokenizers
import torch
import transformers

from llmtrain.checkpoint.export import export
from llmtrain.checkpoint.models import open_model
from llmtrain.cli import main
from llmtrain.errors import UserError
from llmtrain.tokenizer import fingerprint, load_tokenizer, save_tokenizer
from llmtrain.tokenizer.json_model import JsonTokenizer
from tests.data.corpora import write
from tests.helpers import CPU, run
from tests.hf.folders import TOKENS, definition, edit, write_hf_model
from tests.tokenizer.test_convert import CIRCULAR, LOSSLESS, extended
from tests.tokenizer.test_load import stock_sentencepiece

ROWS = 410
LINES = ["the mitoflux and photo synthase sings", "mitoflux,mitofluxes", "so photo synthase"]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    write_hf_model(folder := tmp_path_factory.mktemp("llama"), vocab_size=ROWS)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def use_sentencepiece(folder, model, **config):
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(model)
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    edit(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", **names | config)


def exported(model, out, **options):
    export(open_model(model), out, torch.float32, **options)
    return transformers.AutoTokenizer.from_pretrained(out)


def ids_of(auto, texts):
    return auto(texts, add_special_tokens=False).input_ids


def our_ids(tokenizer, texts):
    return [ids.tolist() for ids in tokenizer.encode(texts)]


def test_an_end_token_appended_as_text_ends_the_row_and_is_not_masked_as_padding(small_run, tmp_path):
    """As TRL's `SFTTrainer` and chat templates append it."""
    run(CPU, *small_run, "train.steps=1", f"run.dir={tmp_path}/run")
    tokenizer, auto = load_tokenizer(tmp_path / "run"), exported(tmp_path / "run", tmp_path / "out")
    rows = [auto(text + auto.eos_token) for text in ("To be", "To be or not")]
    assert rows[0].input_ids == [tokenizer.bos_id, *tokenizer.encode(["To be"])[0], tokenizer.eos_id]
    labels = transformers.DataCollatorForLanguageModeling(auto, mlm=False)(rows)["labels"]
    assert labels[:, -1].tolist() == [tokenizer.eos_id] * 2
    assert tokenizer.eos_id not in tokenizer.encode(["To be</s>"])[0]

    edit(tmp_path / "out/tokenizer_config.json", split_special_tokens=True)  # As in an export of 0.3.1.
    assert exported(tmp_path / "out", tmp_path / "again")("To be</s>").input_ids == rows[0].input_ids


@pytest.mark.parametrize("listed_in", ["added_tokens.json", "tokenizer_config.json"])
@pytest.mark.parametrize("kind", ["json", "sentencepiece", "legacy sentencepiece"])
def test_added_tokens_outside_the_tokenizers_own_file(folder, tmp_path, kind, listed_in):
    first = TOKENS if kind == "json" else 400
    if kind == "json":
        edit(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    else:
        use_sentencepiece(folder, stock_sentencepiece(model_type="bpe", **LOSSLESS), legacy="legacy" in kind)
    added = {"mitoflux": first, "<pad>": first + 1, "photo synthase": first + 2}
    edit(folder / "tokenizer_config.json", pad_token="<pad>")
    if listed_in == "added_tokens.json":
        (folder / listed_in).write_text(json.dumps(added))
    else:
        by_id = {index: {"content": name, "special": name == "<pad>"} for name, index in added.items()}
        edit(folder / listed_in, added_tokens_decoder=by_id)

    expected = ids_of(transformers.AutoTokenizer.from_pretrained(folder), LINES)
    assert {first, first + 2} < set(expected[0])
    assert ids_of(exported(folder, tmp_path / "out"), LINES) == expected
    for tokenizer in (open_model(folder).tokenizer, load_tokenizer(folder)):
        save_tokenizer(tokenizer, tmp_path)
        kept = load_tokenizer(tmp_path)
        assert (fingerprint(kept), our_ids(kept, LINES)) == (fingerprint(tokenizer), expected)
        assert first + 1 not in kept.encode(["a <pad>"])[0]


def test_a_run_whose_import_left_out_the_added_tokens_keeps_its_files_and_gains_them():
    listed = {"added_tokens_decoder": {str(TOKENS): {"content": "mitoflux"}}}
    kept = {"vocab_size": ROWS, "prefix_ids": [], "stop_ids": [], "tokenizer_config": listed, "generation_config": {}}
    tokenizer = JsonTokenizer(definition().encode(), {"eos_token": "<Z>", "llmtrain_inherited": kept})
    assert our_ids(tokenizer, ["mitoflux"]) == [[TOKENS]]
    assert tokenizer.files["tokenizer.json"] == definition().encode()


def test_an_added_token_listed_with_the_wrong_id_is_refused(folder):
    (folder / "added_tokens.json").write_text(json.dumps({"mitoflux": TOKENS + 5}))
    with pytest.raises(UserError, match=f"'mitoflux' is listed with the id {TOKENS + 5}.* would give it {TOKENS}"):
        open_model(folder)
    (folder / "added_tokens.json").write_text(json.dumps({"mitoflux": TOKENS}))
    assert our_ids(open_model(folder).tokenizer, ["mitoflux"]) == [[TOKENS]]


def test_special_symbols_of_a_sentencepiece_folder_stay_text_in_training(folder, tmp_path):
    model = stock_sentencepiece(model_type="bpe", user_defined_symbols=["<end>"], **LOSSLESS)
    use_sentencepiece(folder, model, eos_token="<end>")
    (folder / "added_tokens.json").write_text(json.dumps({"<pad>": 400}))
    edit(folder / "tokenizer_config.json", pad_token="<pad>")
    for tokenizer in (open_model(folder).tokenizer, load_tokenizer(folder)):
        save_tokenizer(tokenizer, tmp_path)
        kept = load_tokenizer(tmp_path)
        assert (fingerprint(kept), kept.eos_id) == (fingerprint(tokenizer), 3)
        assert kept.decode([*kept.encode(["a<end><pad>"])[0], 400, 3]) == "a<end><pad>"
    auto = exported(folder, tmp_path / "out")
    assert (auto("a<end>").input_ids[-1], auto.pad_token_id) == (3, 400)


def test_ids_that_the_model_has_no_row_for_are_left_out_or_refused(tmp_path):
    write_hf_model(folder := tmp_path / "model")
    edit(folder / "config.json", bos_token_id=2**40)
    edit(folder / "generation_config.json", eos_token_id=[1, 9999], pad_token_id=-1)
    edit(folder / "tokenizer_config.json", bos_token="<gone>", pad_token="<pad>")
    assert open_model(folder).tokenizer.stop_ids == (1,)
    auto = exported(folder, tmp_path / "out")
    assert (len(auto), auto.pad_token_id) == (TOKENS, 1)
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "out").pad_token_id == 1

    edit(folder / "tokenizer_config.json", pad_token=None)
    assert exported(folder, tmp_path / "unpadded").pad_token_id == 1

    start = {"type": "RobertaProcessing", "cls": ["<A>", 9999], "sep": ["<Z>", 1]}
    edit(folder / "tokenizer.json", post_processor=start | {"trim_offsets": False, "add_prefix_space": False})
    with pytest.raises(UserError, match="starts each text with the id 9999"):
        open_model(folder)


def test_a_closed_alphabet_with_no_unknown_token_exports(folder, tmp_path):
    genes = tokenizers.Tokenizer(tokenizers.models.Unigram([("<Z>", 0.0), *((base, -1.0) for base in "acgt")], None))
    genes.save(str(folder / "tokenizer.json"))
    assert ids_of(exported(folder, tmp_path / "out"), ["tac<Z>"]) == [[4, 1, 2, 0]]


def test_the_config_is_spelled_as_transformers_4_needs_it(folder, tmp_path):
    """Version 4 fails on a list of `extra_special_tokens` and on a bare object, and overwrites `add_prefix_space`."""
    edit(folder / "tokenizer_config.json", extra_special_tokens=["<turn>"], pad_token={"content": "<A>"})
    spaced = {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True}
    edit(folder / "tokenizer.json", pre_tokenizer=spaced)
    assert "<turn>" in exported(folder, tmp_path / "out").all_special_tokens
    config = json.loads((tmp_path / "out/tokenizer_config.json").read_text())
    assert "extra_special_tokens" not in config
    assert (config["additional_special_tokens"], config["pad_token"]) == (["<turn>"], "<A>")
    assert config["add_prefix_space"] is True


def test_a_model_that_no_tokenizer_json_can_express_keeps_its_ids_and_exports_only_if_allowed(folder, tmp_path, capsys):
    use_sentencepiece(folder, model := extended(*CIRCULAR))
    texts, reference = ["上海上", "海上海"], sentencepiece.SentencePieceProcessor(model_proto=model)
    assert our_ids(open_model(folder).tokenizer, texts) == reference.encode(texts)
    command = ["export", str(folder), str(tmp_path / "out")]
    assert main(command) != 0
    assert "--allow-tokenizer-mismatch" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
    assert main([*command, "--allow-tokenizer-mismatch"]) == 0
    assert (tmp_path / "out/tokenizer.model").read_bytes() == model

    (folder / "added_tokens.json").write_text(json.dumps({"mitoflux": reference.vocab_size()}))
    with pytest.raises(UserError, match=r"none can express.*save_pretrained"):
        open_model(folder)
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    assert reference.vocab_size() in open_model(folder).tokenizer.encode(["mitoflux"])[0]


def test_a_pretrained_models_lossy_tokenizer_is_refused_at_the_first_start_only(folder, tmp_path):
    use_sentencepiece(folder, stock_sentencepiece(model_type="bpe"))
    corpus = write(tmp_path / "text.jsonl", [f"my жираф is {'so ' * n}" for n in range(99)])
    command = (f"train.init_from={folder}", f"data.train={corpus}", f"run.dir={tmp_path}/run", "train.steps=2")
    command += ("train.batch_tokens=64", "train.compile=false", "wandb.mode=disabled", "eval.sample_tokens=0")
    with pytest.raises(UserError, match=r"(?s)loses \d+\.\d% of the text.* tokenizer.allow_lossy=true"):
        run(CPU, *command)
    run(CPU, *command, "tokenizer.allow_lossy=true", "train.stop_at=1")
    run(CPU, *command)
    assert open_model(tmp_path / "run").step == 2


def test_an_export_is_checked_on_the_runs_text_and_needs_none_of_it(small_run, tmp_path):
    """`tokenizers` normalises a letter and its accents as one, and loses the accent of a ligature."""
    model = write(tmp_path / "nfkc.model", stock_sentencepiece(model_type="bpe", byte_fallback=True))
    corpus = write(tmp_path / "text.jsonl", [f"a secret \ufb01\u0301 {n}" for n in range(200)])
    data = (f"data.train={corpus}", "data.val=null", f"tokenizer.path={model}", "tokenizer.allow_lossy=true")
    run(CPU, *small_run, *data, "train.steps=1", f"run.dir={tmp_path}/run")
    with pytest.raises(UserError, match=r"for \d+ of \d+ samples of the run's text\. ") as refusal:
        exported(tmp_path / "run", tmp_path / "out")
    assert "secret" not in str(refusal.value)
    corpus.unlink()
    for path in (tmp_path / "run").glob("data-held-out*"):
        path.unlink()
    assert exported(tmp_path / "run", tmp_path / "out").eos_token == "</s>"
