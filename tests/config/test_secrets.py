import json
import logging
import subprocess
import sys

import pytest

from llmtrain.config.compose import compose
from llmtrain.config.dump import to_yaml
from llmtrain.config.resume import to_saved
from llmtrain.errors import UserError
from llmtrain.launch.unredact import unredact_urls
from llmtrain.monitor.console import log_to_file
from llmtrain.runs.naming import run_path
from llmtrain.storage import remote_files as remote
from llmtrain.storage.redaction import has_secrets, redacted, scrub, url_identity

URLS = [
    "https://me:SECRET@host/a.jsonl?id=SECRET&X-Amz-Signature=SECRET",
    "https://host/a.jsonl?rlkey=SECRET&jwt=a.SECRET.c&Authorization=Bearer%20SECRET",
    "https://SECRET@host:8080/a.jsonl",
    "https://me@mail.org:SECRET@host/a.jsonl",
    "https://me:a@SECRET@host/a.jsonl",
    "https://me:SECRET/a?b#c@host/a.jsonl",
    "https://host/a.jsonl?SECRET",
    "https://host/a.jsonl?SECRET==",
    "https://host?mail=SECRET@mail.org&code=SECRET",
    "https://host/a.jsonl?pwd=it's,(SECRET)é;SECRET",
    "https://host/get?next=https://other/b?code=SECRET",
    "HTTP://me:SECRET@[::1]:80/a?code=SECRET",
    "s3://KEY:SEC/SECRET@bucket/part-?.jsonl",
    "az://box/a.jsonl?sv=1&sig=SECRET",
    "simplecache::https://me:SECRET@host/a?code=SECRET",
]


@pytest.mark.parametrize("url", URLS)
def test_no_password_or_query_value_survives(url):
    assert has_secrets(url)
    assert "SECRET" not in redacted(url) + remote.display_url(url)
    assert redacted(redacted(url)) == redacted(url)
    for text in (url, f"403, url={url!r} and ({url}).\nNext", f"/home/{url.replace('//', '/')}"):
        assert "SECRET" not in scrub(text)
        assert scrub(scrub(text)) == scrub(text)
    event = json.loads(scrub(json.dumps({"reason": f'"{url}"\nnext', "url": url, "step": 3}, separators=(",", ":"))))
    assert "SECRET" not in str(event)
    assert (event["step"], event["reason"][-6:]) == (3, '"\nnext')


def test_the_rest_of_a_text_stays():
    text = "Why? See s3://b/part-?.jsonl, hf://datasets/a/b@main/c, http://host:80/a@2x.txt or docker://a:1@sha256:0."
    assert scrub(text) == text
    assert scrub("403 (url: '/a.jsonl?id=1&code=2'), again") == "403 (url: '/a.jsonl?id=***&code=***'), again"
    assert redacted('https://me:a "b@host/a?id=c "d') == "https://host/a?id=***"


@pytest.mark.parametrize(
    ("location", "identity"),
    [
        ("https://me:SECRET@host/a.jsonl?id=1&X-Amz-Signature=SECRET&sig=SECRET", "https://host/a.jsonl?id=1"),
        ("https://host/a@2x.jsonl?access_token=SECRET", "https://host/a@2x.jsonl"),
        ("s3://KEY:SEC/RET@bucket/part-?.jsonl", "s3://bucket/part-?.jsonl"),
        ("hf://datasets/owner/name@main/a.parquet", "hf://datasets/owner/name@main/a.parquet"),
        ("notes/me:x@y?key=1", "notes/me:x@y?key=1"),
    ],
)
def test_an_identity_drops_only_credentials(location, identity):
    assert url_identity(location) == identity
    assert redacted(identity) == redacted(location)  # So settings that 0.3.1 saved compare equal.


@pytest.mark.parametrize("form", ["data.train={}", "data.train.web.path={}"])
def test_a_renewed_signature_is_the_same_run_and_another_query_value_is_not(form):
    queries = ("id=SECRET1&sig=SECRET1", "id=SECRET1&sig=SECRET2", "id=SECRET2&sig=SECRET1")
    old, renewed, other = (compose(form.format(f"https://host/a.jsonl?{query}")) for query in queries)
    assert "SECRET" not in to_yaml(old) + str(to_saved(old)) + str(run_path(old))
    assert run_path(old) == run_path(renewed) != run_path(other)


def test_the_owner_gets_the_urls_back_and_others_are_told_to_give_them(tmp_path):
    urls = {name: f"http://127.0.0.1:1/a.jsonl?id={name}&sig=1" for name in ("a", "b", "val")}
    config = compose(*(f"data.train.{name}.path={urls[name]}" for name in "ab"), f"data.val={urls['val']}")
    (tmp_path / "config.yaml").write_text(to_yaml(config))
    hidden = compose(file=tmp_path / "config.yaml")
    with pytest.raises(UserError, match="Give the complete URL"):
        remote.filesystem(unredact_urls(hidden, tmp_path).data.val)

    a, b, val = ({"settings": {"path": url}} for url in urls.values())
    (tmp_path / "data-listing.json").write_text(json.dumps({"train": {"a": a, "b": b}, "val": {"val": val}}))
    assert unredact_urls(hidden, tmp_path) == config
    renewed = compose(f"data.val={urls['val']}2", file=tmp_path / "config.yaml")
    assert unredact_urls(renewed, tmp_path).data.val == f"{urls['val']}2"


def test_the_log_file_hides_secrets_in_lines_and_tracebacks(tmp_path):
    with pytest.raises(OSError, match="SECRET"), log_to_file(tmp_path / "train.log"):
        logging.getLogger("llmtrain.data").warning("Retrying %s", URLS[0])
        raise OSError(URLS[1])
    text = (tmp_path / "train.log").read_text()
    assert "SECRET" not in text
    assert all(part in text for part in ("Traceback", "id=***", "rlkey=***"))


CRASH = """
import logging, sys, threading, warnings
from llmtrain.cli import main, stop

def fail(*_):
    raise RuntimeError("failed") from OSError(sys.argv[1])

def run(_):
    logging.getLogger("library").error(sys.argv[1])
    warnings.warn(sys.argv[1])
    (thread := threading.Thread(target=fail)).start()
    thread.join()
    fail()

stop.run = run
main(["stop", "run"])
"""


def test_the_console_hides_secrets_from_any_thread_or_library():
    shown = subprocess.run([sys.executable, "-c", CRASH, URLS[0]], capture_output=True, text=True).stderr
    assert "SECRET" not in shown
    assert shown.count("https://***@host/a.jsonl?id=***&X-Amz-Signature=***") == 4
