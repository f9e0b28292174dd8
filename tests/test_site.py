"""The manual's site. `nox -s docs` builds it in every run, and these look at what it has built."""

import functools
import http.server
import re
import shutil
import threading
from pathlib import Path

import pytest
from bs4 import BeautifulSoup
from markdown_it import MarkdownIt

import browser
from support import ROOT, environment, python

pytestmark = pytest.mark.slow


def build(config, site, check=True):
    command = "-m", "mkdocs", "build", "--config-file", config, "--site-dir", site
    return python(*command, env=environment(NO_MKDOCS_2_WARNING="1"), check=check)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    build(ROOT / "mkdocs.yml", folder := tmp_path_factory.mktemp("site"))
    return folder


def article(site, page):
    return BeautifulSoup((site / page / "index.html").read_text(), "html.parser").article


def test_each_page_has_the_structure_that_commonmark_gives_it(site):
    """MkDocs reads another dialect of Markdown than GitHub does."""

    def shape(html):
        return [len(html.select(tag)) for tag in ("li", "li li", "pre", "tr", "td", "td code")]

    for page in ROOT.glob("docs/*.md"):
        html = MarkdownIt("commonmark").enable("table").render(page.read_text(encoding="utf-8"))
        assert shape(article(site, page.stem)) == shape(BeautifulSoup(html, "html.parser")), page


def test_the_reference_has_every_recorded_class_and_function(site):
    pages = [f"reference/{folder.name}" for folder in (site / "reference").iterdir()]
    headings = " ".join(h.text for page in pages for h in article(site, page).select("h2"))
    record = (ROOT / "tests/public_api.txt").read_text()
    names = set(re.findall(r"(?m)^agilerl(?:\.[a-z_0-9]+)*\.(\w+)(?:\(|$)", record))
    assert len(names) > 150 and names - set(re.findall(r"\w+", headings)) == set()
    assert "Adam's step size." in article(site, "reference/algorithms").text


@pytest.mark.skipif(not (browser.CHROMIUM and browser.DRIVER), reason="It needs Chromium.")
def test_search_finds_the_manual_and_the_reference_and_asks_no_other_host(site, tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=site)
    with (
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server,
        browser.chromium(tmp_path / "profile") as page,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            page.requests()
            page.driver.get(home := f"http://127.0.0.1:{server.server_port}/")
            page.find("[data-md-component=search-query]").send_keys("RolloutAlgorithm")
            links = "return [...document.querySelectorAll('.md-search-result a')].map(a => a.href)"
            page.wait(
                lambda: {"plugins", "reference"} <= {x.split("/")[3] for x in page.run(links)}
            )
            page.driver.save_screenshot("search.png")
            page.driver.get(next(link for link in page.run(links) if "reference" in link))
            assert "state_values" in page.find("article").text
            page.driver.save_screenshot("reference.png")
            assert all(address.startswith(home) for address in page.requests())
        finally:
            server.shutdown()


def test_a_broken_link_or_anchor_fails_the_build():
    for name in ("docs", "examples"):
        shutil.copytree(ROOT / name, name)
    for name in ("README.md", "CHANGELOG.md", "CONTRIBUTING.md", "LICENSE"):
        shutil.copy(ROOT / name, name)
    settings = (ROOT / "mkdocs.yml").read_text().replace("docs/hooks/reference.py, ", "")
    Path("mkdocs.yml").write_text(settings.partition("  - mkdocstrings")[0])
    for link, cause in (("ppo.md#absent", "#absent"), ("../examples/absent.py", "not in the repo")):
        Path("docs/new.md").write_text(f"# New\n\n[A link]({link})\n")
        done = build("mkdocs.yml", "site", check=False)
        assert done.returncode and cause in done.stdout + done.stderr
