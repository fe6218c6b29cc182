"""`python train.py ...` and `torchrun train.py ...` are `llmtrain train ...`."""

import sys

from llmtrain.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
