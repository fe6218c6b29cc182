"""Test this machine's devices, attention backends, collectives and compiler, and say what to install."""

import argparse

from llmtrain.errors import UserError
from llmtrain.runtime.imports import large_imports


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Under torchrun, the collectives are tested across all ranks."


def run(args: argparse.Namespace) -> None:
    with large_imports():
        from llmtrain.runtime.world import join_world
        from llmtrain.training.doctor import run_checks

    failed = []
    with join_world() as world:
        for finding in run_checks(world):
            if world.is_rank_zero:
                print(f"{finding.verdict:<5} {finding.subject:<18} {finding.detail}", flush=True)
            failed += [finding.subject] if finding.verdict == "FAIL" else []
    if failed:
        raise UserError(f"These checks failed: {', '.join(failed)}.")
