import json

import pytest

import llmtrain
from llmtrain.cli import main
from tests.helpers import column
from tests.launching.jobs import needs
from tests.report.browser import chromium, show
from tests.report.conftest import MARKUP

pytestmark = needs("chromedriver")


def test_the_page_draws_everything_offline_and_escapes_html(runs, tmp_path):
    page, order = tmp_path / "report.html", [runs[name] for name in ("eventful", "plain", "span", "released")]
    assert main(["report", *map(str, order), "--prompt", MARKUP, "--out", str(page)]) == 0
    with chromium() as browser:
        show(browser, page)

        def texts(selector):
            return [each.get_attribute("textContent") for each in browser.find_elements("css selector", selector)]

        def traces(selector):
            return browser.execute_script("return document.querySelector(arguments[0]).data", selector)

        loss = traces("#loss")
        assert loss[0]["x"] == list(range(1, 11))
        assert loss[0]["y"] == pytest.approx(column(order[0], "train/loss"), rel=1e-4)
        assert {trace["name"]: trace["x"] for trace in loss[8:]} == {"skip": [3], "rollback": [4], "restart": [6]}
        assert len(texts("#loss .scatterlayer .trace")) == len(loss) == 11
        for key in ("train/lr", "perf/tokens_per_s", "perf/peak_memory_gib"):
            assert len(texts(f'[data-metric="{key}"] .js-line')) == 4
        (norms,) = traces('[data-norm="update_norm"][data-of="1"]')
        assert norms["customdata"][norms["y"].index("blocks.1")] == column(order[1], "layers/update_norm/blocks.1")
        assert len(texts("#layers .heatmaplayer image")) == 6

        browser.execute_script("axis.value = 'tokens'; axis.onchange()")
        assert traces("#loss")[0]["x"] == column(order[0], "tokens")

        assert len(texts("#attention canvas")) == 8 + 8 + 3 * 8 + 2
        browser.find_element("css selector", '.attention[data-of="1"] [title="layer 1, head 2"]').click()
        (roots,) = traces('.attention[data-of="1"] .chart')
        (wanted,) = llmtrain.load(order[1], dtype="fp32").attention(MARKUP)
        assert roots["z"][9] == pytest.approx(wanted.weights[1, 2, 9].sqrt().tolist(), abs=0.003)

        assert texts("#samples mark") == [MARKUP] * 4 and MARKUP in texts(".sample")
        assert "context is 16" in texts("#samples .card")[3]
        assert texts("#loss .legendtext")[0] == texts("#summary .run")[0] == order[0].name
        assert f"reason: {MARKUP}" in texts("#events td")
        browser.execute_script("Plotly.Fx.hover('loss', [{curveNumber: 8, pointNumber: 0}])")
        assert texts("main img, main a, main script") == [] and not browser.execute_script("return window.ran")

        assert browser.get_log("browser") == []
        messages = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
        asked = {each["params"]["request"]["url"] for each in messages if each["method"] == "Network.requestWillBeSent"}
        assert {url for url in asked if not url.startswith(("data:", "blob:", "chrome"))} == {page.as_uri()}
