"""Render the report. All text from a run or a user is either escaped here, or inserted as plain text by the script."""

from datetime import UTC, datetime
from importlib.resources import files

import jinja2
import numpy as np

from llmtrain import __version__
from llmtrain.report import charts, compare
from llmtrain.report.model_outputs import ModelOutputs
from llmtrain.report.run import RunData

SIGNATURE = b'<meta name="generator" content="llmtrain'
EVENTS_SHOWN = 200


def render(runs: list[RunData], model_outputs: list[ModelOutputs]) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("llmtrain.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    differing, shared = compare.settings(runs)
    sections = [
        {
            "name": run.name,
            "summary": _summary(run),
            "event_rows": charts.event_rows(run),
            "samples": {sample["step"]: sample["text"] for sample in run.folder.samples()},
            "outputs": outputs,
            "chart_data": charts.chart_data(run) | {"attention": outputs.attention},
        }
        for run, outputs in zip(runs, model_outputs, strict=True)
    ]
    return templates.get_template("page.html.jinja").render(
        runs=sections,
        warnings=compare.warnings(runs),
        differing=differing,
        shared=shared,
        chart_titles=charts.chart_titles(runs),
        norms=charts.NORMS,
        events_shown=EVENTS_SHOWN,
        version=__version__,
        created=datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"),
        plotly=files("plotly").joinpath("package_data/plotly.min.js").read_text(encoding="utf-8"),
    )


def _summary(run: RunData) -> dict[str, str]:
    def cell(key: str, spec: str, *, median: bool = False) -> str:
        values = run.metrics.columns(key)[2]
        return format(np.median(values) if median else values[-1], spec) if len(values) else ""

    return {
        "State": run.state(),
        "Step": cell("step", ",.0f"),
        "Tokens": cell("tokens", ",.0f"),
        "Training loss": cell("train/loss", ".3f"),
        "Validation loss": cell("val/loss", ".3f"),
        "Bits per byte": cell("val/bits_per_byte", ".3f"),
        "Median tokens/s": cell("perf/tokens_per_s", ",.0f", median=True),
    }
