"""Headless Chromium, for pages in files."""

import contextlib
import json
import os
import shutil
from pathlib import Path

from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
DRIVER = shutil.which("chromedriver")
_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --disable-dev-shm-usage --window-size=1400,1000"
)
_CHARTS = """
return [...document.querySelectorAll(`#${arguments[0]} .plot`)].map((plot) => [
  plot.closest("figure")?.querySelector("h3").firstChild.data ?? "",
  plot.data.map(({ name, x, y, hovertext }) => ({ name: name ?? "", x, y, hovertext })),
]);
"""
_POINT = """
const [plot, x, y] = arguments, { xaxis, yaxis } = plot._fullLayout;
plot.scrollIntoView({ block: "center" });
const { left, top } = plot.getBoundingClientRect();
return [left + xaxis._offset + xaxis.d2p(x), top + yaxis._offset + yaxis.d2p(y)];
"""


@contextlib.contextmanager
def chromium(profile):
    os.environ.update(SE_OFFLINE="true", SE_AVOID_STATS="true")
    options = webdriver.ChromeOptions()
    options.binary_location = CHROMIUM
    for flag in [*_FLAGS.split(), f"--user-data-dir={profile}"]:
        options.add_argument(flag)
    if os.name == "posix" and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(DRIVER)) as driver:
        driver.get("about:blank")
        yield Browser(driver)


class Browser:
    def __init__(self, driver):
        self.driver, self.run = driver, driver.execute_script

    def open(self, path):
        """Fails if the page says anything on the console, or asks for anything."""
        self.driver.get_log("performance")
        self.driver.get(address := Path(path).absolute().as_uri())
        self.settle()
        assert self.requests() == [address]
        return self

    def settle(self):
        def drawn():
            done = self.find("main").get_attribute("aria-busy") == "false"
            assert self.console() == []
            return done

        self.wait(drawn)

    def wait(self, condition):
        return WebDriverWait(self.driver, 60, 0.03).until(lambda _: condition())

    def console(self):
        return [entry["message"] for entry in self.driver.get_log("browser")]

    def requests(self):
        events = [json.loads(e["message"])["message"] for e in self.driver.get_log("performance")]
        sent = [e["params"] for e in events if e["method"] == "Network.requestWillBeSent"]
        return [own["request"]["url"] for own in sent if own["request"]["url"][:5] != "data:"]

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((e) => e.textContent)"
        return self.run(script, selector)

    def rows(self, selector):
        cells = "[...row.cells].map((cell) => cell.textContent)"
        script = f"return [...document.querySelector(arguments[0]).rows].map((row) => {cells})"
        return self.run(script, selector)

    def charts(self, section):
        """What is plotted, by the chart's title and the trace's name."""
        found = self.run(_CHARTS, section)
        return {title: {trace["name"]: trace for trace in traces} for title, traces in found}

    def hover(self, section, x, y):
        """Move the mouse to a point of the section's first chart, and read the label's lines."""
        left, top = self.run(_POINT, self.find(f"#{section} .plot"), x, y)
        labels = f"#{section} .hoverlayer text"
        for point, shown in (({"x": 0, "y": 0}, False), ({"x": left, "y": top}, True)):
            self.driver.execute_cdp_cmd("Input.dispatchMouseEvent", {"type": "mouseMoved", **point})
            self.wait(lambda shown=shown: bool(self.texts(labels)) == shown)
        return self.texts(f"{labels} .line") or self.texts(labels)
