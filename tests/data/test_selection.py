"""Which of a folder's files are trained on."""

import json
import random
import re
import shlex
import shutil
from contextlib import nullcontext

import pytest

from llmtrain.config.compose import compose
from llmtrain.config.data import DataConfig, SourceConfig
from llmtrain.data.files.downloads import Downloads
from llmtrain.data.files.file import local_file
from llmtrain.data.sources.listing import list_files
from llmtrain.errors import UserError
from tests.data.corpora import Run, documents, listed, read, write

NOISE = random.Random(0).randbytes(200_000)
KEY = "-----BEGIN PRIVATE {0}-----\n{1}\n-----END PRIVATE {0}-----\n".format("KEY", "A" * 64)
CODE = {
    "src/secrets.py": 'HEADER = "-----BEGIN PRIVATE KEY-----"\n',
    **{f"src/module_{n}.py": f"def f():\n    return {n}\n" * 40 for n in range(12)},
    "tests/test_module.py": "assert f()\n",
    "train.py": "train()\n",
    "test/app.js": "run();\n",
    "tests/fixture.csv": "a,b\n1,2\n",
    "package.json": '{\n  "name": "app"\n}\n',
    "Makefile": "all:\n\tmake\n",
    "README.md": "# App\n",
    "src/kept.log": "included again by the nearer .gitignore\n",
}
NOT_CODE = {
    ".git/objects/pack": NOISE,
    ".env": b"TOKEN=1",
    ".gitignore": b"/build/\n*.log\n",
    "src/.gitignore": b"!kept.log\n",
    "build/out.js": b"built();",
    "run.log": b"log",
    "deploy.pem": b"secret",
    "deploy_key": KEY.encode(),
    "docs/key.txt": KEY.encode(),
    "service.json": json.dumps({"private_key": KEY}).encode(),
    "prod.env": b"TOKEN=1",
    "config/secrets.yaml": b"token: 1",
    "LICENSE": b"terms",
    "package-lock.json": b"{}",
    "node_modules/lib/index.js": b"lib();" * 9000,
    "env/pyvenv.cfg": b"home = /usr",
    "env/bin/activate.sh": b"export A=1",
    "logo.png": NOISE[:40_000],
    "tool": b"\x7fELF\0",
    "src/latin1.py": b"# caf\xe9\n",
}


def write_all(folder, contents):
    for name, content in contents.items():
        write(folder / name, content.encode() if isinstance(content, str) else content)
    return folder


def files_after_advice(path, **settings):
    """The files that are selected with each override that the error suggests."""
    with pytest.raises(UserError) as error:
        listed(path, **settings)
    overrides = re.findall(r"data\.(?:include|exclude)='[^']*'", str(error.value))
    configs = [compose(f"data.train={path}", *shlex.split(each)).data for each in overrides]
    return [listed(path, include=each.include, exclude=each.exclude) for each in configs]


@pytest.fixture
def repository(tmp_path):
    folder = write_all(tmp_path / "app", CODE | NOT_CODE)
    (folder / "broken.py").symlink_to("gone.py")
    return folder


def test_a_repository_gives_its_text_files_as_they_are(repository):
    assert listed(repository) == sorted(CODE)
    assert read(repository) == sorted(CODE.values())


def test_a_source_file_that_turns_out_not_to_be_text_does_not_stop_the_run(repository):
    write_all(repository, {"late.py": b"x = 1\n" * 2000 + b"# caf\xe9\n", "later.py": b"x = 1\n" * 2000 + b"\0"})
    assert read(repository) == sorted(CODE.values())


def test_source_code_with_a_private_key_in_it_is_not_trained_on(repository):
    write_all(repository, {"settings.py": "x = 1\n" * 2000 + f"KEY = {KEY!r}"})
    assert read(repository) == sorted(CODE.values())


def test_a_code_tree_resumes_from_a_copy(repository, tmp_path):
    rows = Run(tmp_path / "run", repository).rows(20)
    assert Run(tmp_path / "run", shutil.move(repository, tmp_path / "moved"), resuming=True).rows(20) == rows


def test_patterns_narrow_a_folder(repository):
    assert listed(repository, include=["*.js", "Makefile"]) == ["Makefile", "test/app.js"]
    assert listed(repository, include=["tests/"], format="code") == ["tests/fixture.csv", "tests/test_module.py"]
    assert listed(repository, include=["*.py"], exclude=["./src", "tests/"]) == ["train.py"]
    assert read(repository / "train.py", include=["*.js"]) == [CODE["train.py"]]
    with pytest.raises(UserError, match="leave none of its files"):
        listed(repository, include=["*.rs"])


@pytest.mark.parametrize("scripts", [["clean.py"], ["clean.py", "get.sh", "requirements.txt", "pyproject.toml"]])
def test_scripts_next_to_a_dataset_are_not_trained_on(tmp_path, scripts):
    write_all(
        tmp_path, {"a.jsonl": documents(200), "metadata.json": "{}"} | dict.fromkeys(scripts, "import os\n" * 100)
    )
    assert listed(tmp_path) == ["a.jsonl"]
    assert listed(tmp_path, include=["*.jsonl", "*.py"]) == ["a.jsonl", "clean.py"]
    assert read(tmp_path, include=["*.jsonl", "*.py"]) == sorted([*documents(200), "import os\n" * 100])


def test_a_script_next_to_unreadable_files_is_not_the_corpus(tmp_path):
    with pytest.raises(UserError, match="no data file"):
        listed(write_all(tmp_path, {"a.tfrecord": NOISE, "get.sh": "wget\n"}))


@pytest.mark.parametrize("name", ["b.pdf", "b c.warc.gz", "shard", "sub/b.zip", "corpus_test.jsonl"])
def test_skipping_most_of_a_folder_needs_a_decision(tmp_path, name):
    write_all(tmp_path, {"a.txt": "text", name: NOISE})
    assert files_after_advice(tmp_path) == [["a.txt"]]


def test_plain_text_with_an_unknown_extension_can_be_included(tmp_path):
    write_all(tmp_path, {"a.jsonl": ["a"], "b.pdf": NOISE, "part-00000": "text " * 9000})
    assert files_after_advice(tmp_path) == [["a.jsonl"], ["a.jsonl", "part-00000"]]
    assert read(tmp_path, include=["*.jsonl", "part-*"]) == ["a", "text " * 9000]


def test_the_advice_lists_every_file_that_may_be_another_split(tmp_path):
    write_all(tmp_path, {f"data{end}.jsonl": documents(300) for end in ("", "_val", "_test")})
    with pytest.raises(UserError, match=r"exclude='\[/data_val.jsonl,/data_test.jsonl]'.* each file in data.train.$"):
        listed(tmp_path)


@pytest.mark.parametrize("inside", ["", "copy/"])
def test_a_runs_own_files_are_not_data(tmp_path, inside):
    own = ["run.json", "lineage.json", "events.jsonl", "data-tokens.json", "checkpoints/step-00000001/manifest.jsonl"]
    write_all(tmp_path, {"a.jsonl": ["a"]} | {inside + name: "{}" for name in own})
    assert listed(tmp_path) == ["a.jsonl"]


def test_large_data_in_a_repository_needs_a_decision(repository):
    write(repository / "data/corpus.csv", documents(2000))
    assert files_after_advice(repository) == [sorted(CODE), ["data/corpus.csv", "tests/fixture.csv"]]


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
def test_a_small_dataset_with_many_scripts_needs_a_decision(tmp_path, name):
    scripts = [f"step{n}.py" for n in range(8)]
    write_all(tmp_path, {name: '{"text": "a"}\n' * 3000} | dict.fromkeys(scripts, "import os\n" * 50))
    assert files_after_advice(tmp_path) == [scripts, [name]]
    assert listed(tmp_path, format="code") == [name, *scripts]


def test_in_a_mixture_the_advice_names_the_source(tmp_path):
    write_all(tmp_path, {"a.txt": "text", "b.pdf": NOISE, "c.doc": NOISE})
    with pytest.raises(UserError, match=re.escape("data.train.web.exclude='[*.doc,*.pdf]'")):
        listed({"web": SourceConfig(str(tmp_path), exclude=["*.doc"])})


def test_text_next_to_token_files_needs_a_decision(tmp_path):
    write_all(tmp_path, {"input.txt": "text " * 9000, "train.bin": NOISE, "val.bin": NOISE, "prepare.py": "import os"})
    assert files_after_advice(tmp_path) == [["train.bin"], ["input.txt"]]
    assert listed(tmp_path, include=["*.bin", "*.txt"]) == ["input.txt", "train.bin"]


def test_a_compressed_copy_is_read_once(tmp_path):
    write_all(tmp_path, {"a.jsonl": ["a"], "a.jsonl.gz": ["a"], "b.jsonl": ["b"], "b.jsonl.gz": ["c"]})
    assert read(tmp_path) == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("training", "others"),
    [
        ("train-0.jsonl contest.jsonl", "test-0.jsonl validation.jsonl dev.csv"),
        ("data/train-00000-of-00002.parquet", "data/test-00000-of-00001.parquet"),
        ("trainset.jsonl dataset.jsonl", "testset.jsonl devset.jsonl"),
        ("train/a.txt train/test_1.txt", "test/a.txt val/a.txt"),
        ("c4-train.00000-of-01024.json.gz", "c4-validation.00000-of-00008.json.gz"),
        ("StoriesV2-train.txt the-turing-test.txt", "StoriesV2-valid.txt"),
        ("web_train_000001.bin", "web_val_000000.bin"),
        ("corpus.jsonl dev.jsonl test-driven.jsonl", "corpus_val.jsonl TestSet.jsonl"),
        ("books.txt the-turing-test.txt", "test.txt"),
        ("training.md testing.md validation.md dev/a.md", ""),
        ("test-0.jsonl test-1.jsonl", ""),
        ("train/a.py train/b.py train/test/c.py", "test/a.py valid/a.py"),
    ],
)
def test_other_splits_are_skipped(tmp_path, training, others):
    write_all(tmp_path, dict.fromkeys(f"{training} {others}".split(), "ab"))
    assert listed(tmp_path) == sorted(training.split())


def test_one_folder_serves_as_training_and_validation_data(tmp_path):
    folder = write_all(tmp_path / "data", {f"{name}.jsonl": [name] for name in ("train", "valid", "test")})
    corpus = Run(tmp_path / "run", folder, val=folder).corpus
    assert [file.name for file in (*corpus.train["train"].files, *corpus.val["val"].files)] == [
        "train.jsonl",
        "valid.jsonl",
    ]
    assert read([str(folder), str(folder / "test.jsonl")]) == ["test", "train"]


def test_a_list_of_paths_is_one_source_that_survives_a_move(tmp_path):
    contents = {f"{name}/a.jsonl": documents(30, seed) for seed, name in enumerate(["en/web", "de/web", "books"])}
    write_all(tmp_path / "old", contents)

    def paths(root):
        return [str(tmp_path / root / each) for each in ("en/web", "de/web/*.jsonl", "books/a.jsonl", "en/web/a.jsonl")]

    assert listed(paths("old")) == sorted(contents)
    rows = Run(tmp_path / "run", paths("old")).rows(50)
    shutil.move(tmp_path / "old", tmp_path / "new")
    assert Run(tmp_path / "run", paths("new"), resuming=True).rows(50) == rows
    with pytest.raises(UserError, match=r"nothing matches .*old/en/web"):
        listed(paths("old"))
    with pytest.raises(UserError, match="cannot mix local paths with URLs"):
        listed([*paths("new"), "s3://bucket/a.jsonl"])


def test_a_list_of_urls(server, tmp_path):
    write_all(server.folder, {"en/a.jsonl": ["a"], "de/a.jsonl": ["b"]})
    urls = [f"{server.url}/en/a.jsonl?signature=secret", f"{server.url}/de/"]
    assert listed(urls, cache_dir=str(tmp_path)) == ["de/a.jsonl", "en/a.jsonl"]


def test_a_resume_keeps_files_that_a_new_run_would_skip(repository, tmp_path):
    names = ["node_modules/lib/index.js", "package.json", "tests/fixture.csv"]
    saved = [local_file(name, str(repository / name)) for name in names]
    write(repository / "b.pdf", NOISE)
    files = list_files(SourceConfig(str(repository)), "train", Downloads(tmp_path), saved).files
    assert set(saved) <= set(files)


@pytest.mark.parametrize("path", ["gone", "gone/*.jsonl", "empty", "{url}/gone.jsonl"])
def test_on_a_resume_a_missing_path_lists_no_files(server, tmp_path, path):
    saved = [local_file("a.jsonl", str(write(tmp_path / "a.jsonl", ["a"])))]
    (tmp_path / "empty").mkdir()
    source = SourceConfig(path.format(url=server.url) if "{" in path else str(tmp_path / path))
    assert list_files(source, "train", Downloads(tmp_path), saved).files == []


@pytest.mark.parametrize("status", [403, 410, 451])
def test_a_withdrawn_url_is_missing_and_a_forbidden_one_is_an_error(server, tmp_path, status):
    server.fault = lambda: status
    with pytest.raises(UserError, match="HTTP 403") if status == 403 else nullcontext():
        assert list_files(SourceConfig(f"{server.url}/a.jsonl"), "train", Downloads(tmp_path), []).files == []


def test_lists_and_patterns_as_overrides():
    data = compose("data.train=[a/,b/*.jsonl]", "data.val={v: [c,d]}", "data.exclude=*.pdf").data
    assert (data.train, data.val["v"].path, data.exclude) == (["a/", "b/*.jsonl"], ["c", "d"], ["*.pdf"])


def test_an_empty_list_is_refused():
    assert "data.train is empty" in DataConfig(train=[]).problems()[0]
