"""The page in a real browser."""

import json
import shutil

import pytest

import costmodel
from costmodel.reports.overviews import KINDS
from tests.reports.results import NAMES, result_of

webdriver = pytest.importorskip("selenium.webdriver")
pytest.importorskip("plotly")


@pytest.fixture(scope="module")
def browser():
    if not (driver := shutil.which("chromedriver")):
        pytest.skip("needs Chromium and chromedriver")
    options = webdriver.ChromeOptions()
    for flag in ("--headless", "--no-sandbox", "--disable-dev-shm-usage", "--window-size=1300,2600"):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


def visit(browser, result, folder):
    browser.get_log("performance")
    browser.get(costmodel.write_report(result, folder / "a page.html").as_uri())


def found(browser, selector):
    return browser.find_elements("css selector", selector)


def assert_quiet(browser):
    assert [entry for entry in browser.get_log("browser") if entry["level"] == "SEVERE"] == []
    messages = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    urls = [m["params"]["request"]["url"] for m in messages if m["method"] == "Network.requestWillBeSent"]
    assert urls and not [url for url in urls if url.startswith(("http", "ws"))]


@pytest.mark.parametrize("kind", KINDS)
def test_every_page_draws_offline_and_runs_no_name(kind, browser, tmp_path):
    visit(browser, result_of(kind, tmp_path), tmp_path)
    assert found(browser, "#table tbody tr") and not found(browser, "img")
    assert len(found(browser, ".chart .plot-container")) == len(found(browser, ".chart"))
    assert_quiet(browser)


def test_a_click_shows_a_nodes_details(browser, tmp_path):
    visit(browser, result_of("estimate", tmp_path), tmp_path)
    found(browser, ".node.inaccurate")[0].click()
    details = found(browser, "#details")[0].text
    assert NAMES[1] in details and "no rule" in details
    assert_quiet(browser)


def test_a_module_opens_and_the_table_sorts_and_searches(browser, tmp_path):
    est = costmodel.estimate("resnet50", "l4", batch=32)
    visit(browser, est, tmp_path)
    webdriver.ActionChains(browser).double_click(found(browser, ".node.folded")[0]).perform()
    assert "layer1" in found(browser, "#trail")[0].text

    def names():
        return [cell.text for cell in found(browser, "#table tbody td:first-child")]

    assert names()[0] == est.nodes["time_s"].idxmax()
    found(browser, "#table th")[0].click()
    assert names()[0] == min(est.nodes.index, key=str.lower)
    found(browser, "#search")[0].send_keys("MaxPool")
    assert names() == list(est.nodes.query("op == 'MaxPool'").index)
    assert_quiet(browser)
