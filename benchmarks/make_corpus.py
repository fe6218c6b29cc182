"""Build a benchmark corpus from Debian 12's packages: `docs` is manuals and dictionaries, and `code` is Python.

    apt-get update && python benchmarks/make_corpus.py docs runs/docs

It downloads the packages without installing them, and writes train.jsonl and val.jsonl. Files are cut at blank lines
into documents of about 4 kB, exact duplicates are dropped, and the rest are shuffled.
"""

import argparse
import gzip
import html
import json
import random
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

# Each package, and the pattern of the files to take from it.
DOCS = {
    "anarchism": "**/html/*.html",
    "cmake-doc": "**/_sources/**/*.txt",
    "dict-foldoc": "**/*.dict.dz",
    "dict-gcide": "**/*.dict.dz",
    "dict-wn": "**/*.dict.dz",
    "gap-doc": "**/chap*[0-9].html",
    "git-doc": "**/*.txt",
    "libreoffice-help-en-us": "**/text/**/*.html",
    "linux-doc-6.1": "**/_sources/**/*.txt",
    "llvm-14-doc": "**/_sources/**/*.txt",
    "perl-doc": "**/*.pod",
    "postgresql-doc-15": "**/*.html",
    "python-django-doc": "**/*.html",
    "python-sqlalchemy-doc": "**/rst/**/*.rst*",
    "python3.11-doc": "**/_sources/**/*.txt",
    "racket-doc": "**/*.html",
}
LIBRARIES = ("astropy", "django", "matplotlib", "networkx", "pandas", "scipy", "sqlalchemy", "sympy", "twisted")
CODE = dict.fromkeys(["libpython3.11-stdlib", *(f"python3-{name}" for name in LIBRARIES)], "**/*.py")
CORPORA = {"docs": DOCS, "code": CODE}

DOCUMENT_CHARS, MIN_CHARS, MAX_CHARS = 4000, 300, 64000
VALIDATION_SHARE = 0.012
# Consecutive documents of a file go to the same split, so that few neighbours of a validation document are trained on.
DOCUMENTS_PER_GROUP = 16


def package_files(package, pattern):
    with tempfile.TemporaryDirectory() as folder:
        download = subprocess.run(["apt-get", "download", package], cwd=folder, capture_output=True, text=True)
        if download.returncode:
            sys.exit(f"{download.stderr}Could not download {package}. Run `apt-get update`, on Debian 12.")
        subprocess.run(["dpkg", "-x", next(Path(folder).glob("*.deb")), folder], check=True)
        for path in sorted(Path(folder).glob(pattern)):
            if path.is_file() and "translations" not in path.parts:
                yield path


def plain_text(path):
    raw = path.read_bytes()
    text = (gzip.decompress(raw) if path.suffix in (".gz", ".dz") else raw).decode(errors="ignore")
    if path.suffix == ".html":
        paragraphs = [re.sub(r"<[^>]+>", "", each) for each in re.findall(r"(?s)<p\b[^>]*>(.*?)</p>", text)]
        text = "\n\n".join(" ".join(html.unescape(each).split()) for each in paragraphs)
    if path.suffix == ".dz":  # Undo a dictionary's indentation and line wrapping.
        text = re.sub(r"\n(?=\S)", "\n\n", re.sub(r"\n +(?=\S)", " ", text))
    without_colours = re.sub(r"\x1b\[[0-9;]*[A-Za-z]", "", text)
    return re.sub(r"\n{3,}", "\n\n", without_colours)


def documents(text):
    document = ""
    for paragraph in text.split("\n\n"):
        document += paragraph + "\n\n"
        if len(document) >= DOCUMENT_CHARS:
            yield document.strip()
            document = ""
    if len(document) > MIN_CHARS:
        yield document.strip()


def split_documents(texts):
    """Return the training and validation documents, by the split's name."""
    rng, seen, splits = random.Random(0), set(), {"train": [], "val": []}
    for text in texts:
        for index, document in enumerate(documents(text)):
            if index % DOCUMENTS_PER_GROUP == 0:
                split = splits["val" if rng.random() < VALIDATION_SHARE else "train"]
            if document not in seen and len(document) < MAX_CHARS:
                seen.add(document)
                split.append(document)
    for split in splits.values():
        rng.shuffle(split)
    return splits


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", choices=CORPORA)
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    if not shutil.which("apt-get"):
        sys.exit("This needs apt-get. Run it on Debian 12, or in a debian:12 container.")
    if (args.folder / "train.jsonl").exists():  # The results cached there would no longer match the text.
        sys.exit(f"{args.folder} already holds a corpus. Choose another folder.")

    files = (path for source in CORPORA[args.corpus].items() for path in package_files(*source))
    splits = split_documents(map(plain_text, files))
    args.folder.mkdir(parents=True, exist_ok=True)
    for name, texts in splits.items():
        (args.folder / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        print(f"{name}: {len(texts):,} documents, {sum(map(len, texts)) / 1e6:.1f}M characters")


if __name__ == "__main__":
    main()
