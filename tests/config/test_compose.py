import pytest
import yaml

from llmtrain.config.compose import compose, compose_jobs
from llmtrain.config.dump import to_yaml
from llmtrain.config.validate import to_config
from llmtrain.errors import UserError
from llmtrain.recipe import derive_shape
from llmtrain.runs.naming import run_path, separate_sweep_jobs


def refusal(*arguments, **options):
    with pytest.raises(UserError) as caught:
        compose(*arguments, **options)
    return str(caught.value)


def test_the_demo_settings_apply_only_without_data():
    assert compose().data.train == "demo:shakespeare"
    assert compose("model=tiny").model.dim == 256
    own = compose("data.train=corpus")
    assert (own.model.dim, own.data.seq_len, own.train.steps, own.train.batch_tokens) == (None,) * 4


@pytest.mark.parametrize(
    "path", ["my texts/été", "~/a", "a=b,c", "x (1) [2]", "{a,b}.jsonl", "#1", "it's", "007", "1e3", "true", "文/*.txt"]
)
def test_a_path_needs_no_quoting(path):
    config = compose(f"data.train={path}", f"run.dir={path}")
    assert config.data.train == config.run.dir == path
    assert to_config(yaml.safe_load(to_yaml(config))) == config


def test_hydras_grammar():
    config = compose("+model.dim=64", "++optim.lr=3e-4", "train.tokens=1e9", "~optim.clip", "run.seed=${model.dim}")
    assert (config.model.dim, config.optim.lr, config.train.tokens) == (64, 3e-4, 10**9)
    assert (config.optim.clip, config.run.seed) == (None, 64)
    assert compose("run.dir='a b'").run.dir == "a b"


@pytest.mark.parametrize("sources", ["{web:{path:a,weight:0.8},code:b}", "{web: {path: á, weight: 0.8}, code: b}"])
def test_named_sources(sources):
    train = compose(f"data.train={sources}", "data.train.web.text_column=body").data.train
    assert (train["web"].weight, train["web"].text_column, train["code"].path) == (0.8, "body", "b")


@pytest.mark.parametrize(
    ("typo", "meant"),
    [
        ("model.layer=2", "model.layers"),
        ("+train.step=2", "train.steps"),
        ("modle.dim=2", "model.dim"),
        ("lr=0.1", "optim.lr"),
        ("train.seq_len=8", "data.seq_len"),
        ("model.mixer=pool", "'model.layer_types=[pool]'"),
        ("model.mixers=[pool,attention]", "'model.layer_types=[pool,attention]'"),
        ("model=125M", "125m"),
        ("train.precision=bf61", "bf16"),
        ("data.train={a:{path:x,wieght:1}}", "data.train.a.weight"),
    ],
)
def test_a_typo_gets_the_nearest_key(typo, meant):
    assert f"Did you mean {meant}?" in refusal(typo)


def test_all_problems_come_in_one_message():
    bad = ["model.dim=wide", "optim.lr=nan", "log.every=0", "train.stpes=1", "optim=sgd", "stray", "eval=3"]
    message = refusal(*bad, "train.steps=1", "train.epochs=1", "model.heads=4", "model.kv_heads=3")
    assert message.startswith("9 problems")
    assert all(argument.partition("=")[0] in message for argument in bad)


@pytest.mark.parametrize(
    "choice", ["defaults:\n  - model: 1b\n  - _self_", "defaults: [override /model: 1b]", "model: 1b"]
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_file_overrides_presets_and_the_command_line_overrides_the_file(tmp_path, choice, encoding):
    file = tmp_path / "mes réglages" / "train.yaml"
    file.parent.mkdir()
    file.write_text(f"{choice}\ndata: {{train: é}}\ntrain: {{steps: 5}}\nrun: {{seed: 3}}\n", encoding, newline="\r\n")
    config = compose("train.tokens=100", file=file)
    assert (config.model.dim, config.data.train, config.run.seed) == (2048, "é", 3)
    assert (config.train.steps, config.train.tokens) == (None, 100)
    assert compose("model=tiny", file=file).model.dim == 256


def test_a_users_own_presets_and_includes(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/mine.yaml").write_text("defaults: [125m]\nlayers: 5")
    (tmp_path / "base.yaml").write_text("data: {train: corpus}\nrun: {seed: 1}")
    (tmp_path / "job.yaml").write_text("defaults: [base, model: mine]\nrun: {seed: 2}")
    config = compose(file=tmp_path / "job.yaml")
    assert (config.model.dim, config.model.layers, config.data.train, config.run.seed) == (768, 5, "corpus", 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("optim:\n  learning_rat: 1\n  wieght_decay: 0", "Did you mean optim.weight_decay?"),
        ("train: [", "cannot be read as YAML"),
        ("- 1", "expected a mapping"),
        ("defaults: [absent]", "absent"),
        ("train: 5", "train"),
        ("defaults: [job]", "back to itself"),
        ("hydra: {run: {dir: x}}", "run.dir"),
        ("hydra.run.dir: x", "run.dir"),
        ("defaults: [1: a]", "not the name of a group"),
        ("run: {dir: '${nothing}'}", "nothing"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, text, message):
    (tmp_path / "job.yaml").write_text(text)
    assert message in refusal(file=tmp_path / "job.yaml")


def test_an_included_file_can_choose_presets(tmp_path):
    (tmp_path / "base.yaml").write_text("defaults: [model: 125m]\noptim: adamw\ndata.train: a\ntrain: {steps: 5}")
    (tmp_path / "job.yaml").write_text("defaults: [base]\ndata.seq_len: 64\ntrain.tokens: 1e6")
    config = compose(file=tmp_path / "job.yaml")
    assert (config.model.dim, config.optim.name, config.data.train, config.data.seq_len) == (768, "adamw", "a", 64)
    assert (config.train.steps, config.train.tokens) == (None, 10**6)


def test_a_command_line_preset_replaces_the_files_model_or_optimizer(tmp_path):
    file = tmp_path / "job.yaml"
    file.write_text("model: {dim: 64, ffn_dim: 99, window: 8, attention: sdpa}\noptim: {name: muon, lr: 0.5, clip: 2}")
    config = compose("model=tiny", "optim=adamw", file=file)
    assert (config.model.dim, config.model.ffn_dim, config.model.window) == (256, None, None)
    assert config.model.attention == "sdpa"
    assert (config.optim.name, config.optim.lr, config.optim.clip) == ("adamw", None, 2)
    assert compose("optim=muon", file=file).optim.lr == 0.5
    file.write_text("model: {layers: 6}\noptim: {lr: 0.5}")
    config = compose("model=tiny", "optim=adamw", file=file)
    assert (config.model.layers, config.optim.lr) == (6, 0.5)


def test_an_unquoted_no_in_yaml_is_read_as_text(tmp_path):
    (tmp_path / "job.yaml").write_text("data: {train: a, quoted: no}")
    assert compose(file=tmp_path / "job.yaml").data.quoted == "no"


def test_each_job_of_a_sweep_gets_its_own_folder():
    arguments = ["optim=muon,adamw", "run.seed=range(2)", "run.dir=sweep"]
    jobs = separate_sweep_jobs(compose_jobs(arguments, None, None, multirun=True)).values()
    assert [(job.optim.name, job.run.seed) for job in jobs] == [("muon", 0), ("muon", 1), ("adamw", 0), ("adamw", 1)]
    assert len({job.run.dir for job in jobs}) == 4
    operational = compose_jobs(["train.precision=fp32,bf16"], None, None, multirun=True)
    assert len({run_path(job) for job in separate_sweep_jobs(operational).values()}) == 2
    assert "--multirun" in refusal("optim.lr=1,2")


@pytest.mark.parametrize("preset", ["tiny", "bert_base", "mistral_7b"])
def test_a_command_line_preset_replaces_the_model_of_a_saved_config(tmp_path, preset):
    other = "model=mixtral", "model.objective=span", "model.window=9", "model.tie_embeddings=true", "model.noise.span=2"
    (tmp_path / "config.yaml").write_text(to_yaml(derive_shape(compose("data.train=x", "data.seq_len=64", *other), 0)))
    found = compose(f"model={preset}", file=tmp_path / "config.yaml")
    assert found.model == compose("data.train=x", f"model={preset}").model


def test_a_url_in_a_mapping_needs_quotes_and_the_error_says_so():
    with pytest.raises(UserError, match="put a URL in quotes"):
        compose("data.train={a: {path: http://host/a.jsonl?id=1, weight: 2}}")
    assert compose('data.train={a: {path: "http://host/a.jsonl?id=1"}}').data.train["a"].path.endswith("?id=1")


def test_a_mapping_is_overridden_key_by_key(tmp_path):
    (file := tmp_path / "job.yaml").write_text("optim: {name: torch.optim.SGD, args: {momentum: 0.9, dampening: 1}}")
    config = compose("optim.args.dampening=0", "optim.args.nesterov=true", file=file)
    assert config.optim.args == {"momentum": 0.9, "dampening": 0, "nesterov": True}
    assert refusal("optim.args.a=nan", "optim.args.b=inf", file=file).startswith("2 problems")


def test_an_escaped_interpolation_in_a_list_survives_saving(tmp_path):
    (file := tmp_path / "job.yaml").write_text(r"data: {train: a, exclude: ['\${NAME}.txt']}")
    config = compose(file=file)
    file.write_text(to_yaml(config))
    assert compose(file=file).data.exclude == config.data.exclude == ["${NAME}.txt"]
