import json
import lzma
from functools import cache
from pathlib import Path

import llmtrain

AWKWARD = [
    "def f(x):\n\tif x:\n        return  {'a': 1}\n\n\n",
    "  leading and trailing  ",
    "windows\r\nline ends\r",
    "emoji 🙂👩‍👩‍👧, 漢字とかな, ﬁ ① e\u0301 \u00a0\u200b\ufeff\u2585",
    "nul \0 and escape \x1b",
    "typed </s> <s> <unk> <0x41> <|endoftext|>",
    "\n",
    "\u2581a spark\u2581line \u2581\u2581\u2582 \ufdd0\u2581<0xE2>",
    "<0x41>",
]


@cache
def scenes(count=12):
    with lzma.open(Path(llmtrain.__file__).parent / "demo/shakespeare.jsonl.xz") as lines:
        return [json.loads(next(lines))["text"] for _ in range(count)]
