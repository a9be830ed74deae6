"""The page in a real browser."""

import json
import os
import shutil

import pytest

import costmodel
from costmodel.reports.overviews import KINDS
from tests.reports.results import NAMES, result_of

webdriver = pytest.importorskip("selenium.webdriver")
pytest.importorskip("plotly")

FLAGS = [
    "headless",
    "disable-dev-shm-usage",
    "disable-gpu",
    "disable-background-networking",
    "disable-component-update",
]


@pytest.fixture(scope="module")
def browser():
    if not (driver := shutil.which("chromedriver")):
        pytest.skip("needs Chromium and chromedriver")
    options = webdriver.ChromeOptions()
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0  # Chromium has no sandbox for root
    for flag in (*FLAGS, *["no-sandbox"] * is_root):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


def visit(browser, result, folder, width=1280, theme="light"):
    screen = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    features = [{"name": "prefers-color-scheme", "value": theme}]
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
    browser.get_log("performance")
    browser.get(costmodel.write_report(result, folder / "a page.html").as_uri())


def found(browser, selector):
    return browser.find_elements("css selector", selector)


def texts(browser, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map((element) => element.textContent)"
    return browser.execute_script(script, selector)


def press(browser, selector, text=""):
    """With a real pointer, on the first such element that holds the text."""
    element = found(browser, selector)[[text in each for each in texts(browser, selector)].index(True)]
    browser.execute_script("arguments[0].scrollIntoView({block: 'center', inline: 'center'})", element)
    webdriver.ActionChains(browser, duration=0).move_to_element(element).pause(0.15).click().perform()


def assert_quiet(browser):
    assert [entry for entry in browser.get_log("browser") if entry["level"] == "SEVERE"] == []
    messages = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    urls = [m["params"]["request"]["url"] for m in messages if m["method"] == "Network.requestWillBeSent"]
    assert urls and not [url for url in urls if url.startswith(("http", "ws"))]


# Loading a page is slow, so one kind stands for all that have the same charts.
@pytest.mark.parametrize("kind", {kind.charts or name: name for name, kind in KINDS.items()}.values())
def test_every_page_draws_offline_on_a_phone_and_runs_no_name(kind, browser, tmp_path):
    visit(browser, result_of(kind), tmp_path, width=390, theme="dark")
    assert found(browser, "#answer .value") and not found(browser, "img")
    assert (
        len(found(browser, ".chart .plot-container"))
        == len(found(browser, ".chart"))
        >= bool(KINDS[kind].charts)
    )
    trapping = """return [...document.querySelectorAll("body *")].filter((box) =>
        box.scrollHeight > box.clientHeight + 1 && /auto|scroll/.test(getComputedStyle(box).overflowY))"""
    assert browser.execute_script(trapping) == []
    assert browser.execute_script("return document.documentElement.scrollWidth") <= 390
    assert_quiet(browser)


def test_a_cause_leads_to_its_node_and_the_theme_switches(browser, tmp_path):
    visit(browser, result_of("estimate"), tmp_path)
    press(browser, ".problems tbody tr", "no rule")
    press(browser, "#places button", "Graph")
    details = found(browser, "#details")[0].text
    assert NAMES[1] in details and "no rule" in details and found(browser, ".node.inaccurate.selected")

    def papers():
        card = found(browser, "#graph")[0].value_of_css_property("background-color")
        return {card, found(browser, ".main-svg")[0].value_of_css_property("background-color")}

    assert papers() == {"rgba(255, 255, 255, 1)"}
    press(browser, "#theme")
    assert papers() == {"rgba(24, 31, 43, 1)"}
    assert_quiet(browser)


def test_the_views_lead_to_each_other(browser, tmp_path):
    est = costmodel.estimate("resnet50", "l4", batch=32)
    visit(browser, est, tmp_path)
    timeline = "document.querySelector('.chart')"

    def names():
        return texts(browser, "#table tbody td:first-child")

    press(browser, "#table tbody tr", "MaxPool")
    press(browser, "#places button", "Timeline")
    start_s, end_s = browser.execute_script(f"return {timeline}.layout.xaxis.range")
    (pool,) = est.kernels.query("op == 'MaxPool'").itertuples()
    assert start_s <= pool.start_s < pool.end_s <= end_s < est.latency_s / 2
    assert browser.execute_script(f"return {timeline}.data.flatMap((t) => t.selectedpoints).length") == 2
    press(browser, "#places button", "Nodes")
    assert texts(browser, "#table .picked td:first-child") == list(pool.nodes)

    press(browser, ".icicle .slice", "layer3")
    press(browser, "#places button", "Graph")
    assert texts(browser, "#trail > *")[-1] == "layer3"
    inside = est.nodes.query("module.str.startswith('layer3') and time_s > 0")
    assert (
        names()[0] == inside["time_s"].idxmax()
        and f"of {len(inside)} selected" in texts(browser, "#range")[0]
    )

    press(browser, ".chart .bars .point")
    assert texts(browser, "#picked")[0] in set(est.kernels["name"])

    press(browser, "#clear")
    assert names()[0] == est.nodes["time_s"].idxmax()
    press(browser, "#table th")
    assert names()[0] == min(est.nodes.index, key=str.lower)
    found(browser, "#search")[0].send_keys("MaxPool")
    assert names() == list(pool.nodes)
    press(browser, ".node.folded")
    press(browser, ".node.folded")
    assert len(texts(browser, "#trail > *")) == 3
    assert_quiet(browser)


def test_a_sweep_is_ranked_at_the_prices_and_limit_that_are_typed(browser, tmp_path):
    def sweep(**prices):
        return costmodel.sweep("mobilenet_v2", ["t4", "l4"], batch=[1, 8, 64], prices=prices)

    def name(table):
        best = table.loc[table["cost_per_million"].idxmin()]
        return f"{best.device}, batch {best.batch}"

    visit(browser, sweep(l4=0.8), tmp_path)
    t4, l4 = found(browser, "[name=price]")
    assert l4.get_attribute("value") == "0.8" and texts(browser, "#choice strong")[0] == name(sweep(l4=0.8))
    t4.send_keys("0.01")
    table = sweep(l4=0.8, t4=0.01)
    assert texts(browser, "#choice strong")[0] == name(table)
    assert texts(browser, "#choice li div")[0].startswith(f"{table['cost_per_million'].min():.3g} a million")
    limit_s = table.query("batch == 8")["latency_s"].min() * 1.001
    found(browser, "[name=latency]")[0].send_keys(f"{1e3 * limit_s:.5f}")
    quick = table[table["latency_s"] <= limit_s]
    assert texts(browser, "#choice strong")[0] == name(quick) != name(table)
    assert len(found(browser, "#choice li")) == len(quick)
    assert_quiet(browser)
