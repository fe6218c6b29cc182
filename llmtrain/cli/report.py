"""Write one HTML file that shows a run, or several side by side."""

import argparse
from pathlib import Path

from llmtrain.cli.settings import add_plugin_option, load_plugin_option
from llmtrain.errors import UserError
from llmtrain.storage.atomic import write_atomically


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run folder, finished or still training")
    parser.add_argument(
        "--out", "-o", type=Path, metavar="FILE", help="default: RUN/report.html, or ./report.html for several runs"
    )
    parser.add_argument("--prompt", metavar="TEXT", help="the prompt for the attention maps and the sample")
    parser.add_argument(
        "--no-model", action="store_true", help="load no weights, and omit the attention maps and the sample"
    )
    parser.add_argument("--force", action="store_true", help="replace FILE even if it is not a report")
    add_plugin_option(parser)


def run(args: argparse.Namespace) -> None:
    from llmtrain.report.model_outputs import ModelOutputs, run_model
    from llmtrain.report.page import SIGNATURE, render
    from llmtrain.report.run import read_runs

    if args.no_model and args.prompt is not None:
        raise UserError("--prompt needs the model. Leave out --no-model.")
    load_plugin_option(args)
    runs = read_runs(args.runs)
    out = args.out.expanduser() if args.out else (runs[0].folder.path if len(runs) == 1 else Path()) / "report.html"
    try:
        if out.exists() and not args.force:
            with out.open("rb") as file:
                if (header := file.read(1000)) and SIGNATURE not in header:
                    raise UserError(f"{out} exists and is not a report. Choose another --out, or add --force.")
        model_outputs = [
            ModelOutputs("Left out by --no-model.") if args.no_model else run_model(run_data.folder, args.prompt)
            for run_data in runs
        ]
        out.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(out, render(runs, model_outputs).encode(errors="replace"), durable=False)
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error.strerror}. Choose another --out.") from None
    print(out)
