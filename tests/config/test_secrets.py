import pytest

from llmtrain.config.compose import compose
from llmtrain.config.resume import to_saved
from llmtrain.config.secrets import without_secrets
from llmtrain.config.text import to_yaml
from llmtrain.runs.naming import run_path


@pytest.mark.parametrize(
    ("location", "shown"),
    [
        ("https://me:SECRET@host/a.jsonl?id=1&X-Amz-Signature=SECRET&sig=SECRET", "https://host/a.jsonl?id=1"),
        ("https://host/a@2x.jsonl?access_token=SECRET", "https://host/a@2x.jsonl"),
        ("s3://KEY:SEC/RET@bucket/part-?.jsonl", "s3://bucket/part-?.jsonl"),
        ("hf://datasets/owner/name@main/a.parquet", "hf://datasets/owner/name@main/a.parquet"),
        ("notes/me:x@y?key=1", "notes/me:x@y?key=1"),
    ],
)
def test_only_credentials_are_dropped(location, shown):
    assert without_secrets(location) == shown


@pytest.mark.parametrize("form", ["data.train={}", "data.train.web.path={}"])
def test_a_signature_is_never_saved_and_renewing_it_finds_the_same_run(form):
    old, new = (compose(form.format(f"https://host/a.jsonl?sig=SECRET{number}")) for number in (1, 2))
    assert "SECRET" not in to_yaml(old) + str(to_saved(old)) + str(run_path(old))
    assert run_path(old) == run_path(new)
