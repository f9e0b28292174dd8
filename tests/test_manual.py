"""The manual: its code runs, its tables are the declared ones, and its links lead somewhere."""

import json
import re
import runpy
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest

import agilerl
import chats
import language
from agilerl.cli import listings
from agilerl.plugins.registry import registry
from manual import PAGES, blocks, run_page, tiny_budget
from support import ROOT

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ELSEWHERE = {"plugins.md": "core/test_plugin_kit.py", "scaling.md": "test_workers.py"}
AROUND = {
    "environments.md": {
        "algorithm": {"name": "DQN", "learn_step": 48, "batch_size": 4},
        "training": {"pop_size": 4},  # one generation, since each reset loads the game again
    },
    "multi-agent.md": {
        "algorithm": {"name": "IPPO"},
        "environment": {"name": "mpe2.simple_speaker_listener_v4"},
    },
}


def lines(name, rows):
    Path(name).write_text("\n".join(map(json.dumps, rows)))


def prepare(name):
    """The files that a page takes its reader to have."""
    if name.startswith("llm"):
        language.saved_model(REAL_MODEL)  # a folder of that name comes before the hub
        shutil.copy(language.GUESS, "guess.py")
        lines("sums.jsonl", language.rows())
        lines("log.jsonl", language.logged_games(60))
    elif name == "tables.md":
        table = pd.read_csv(ROOT / "examples/bandits/offers.csv").head(60)
        table.assign(name="A", email="a@b", postcode=[10, 20] * 30).to_csv("customers.csv")


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda path: path.name)
def test_a_pages_code_runs(page, monkeypatch):
    if page.name in ELSEWHERE:  # since it needs a plugin or a cluster
        assert f'run_page("docs/{page.name}"' in (ROOT / "tests" / ELSEWHERE[page.name]).read_text()
        return
    prepare(page.name)
    monkeypatch.syspath_prepend(ROOT / "examples/llm")
    scope = run_page(page, AROUND.get(page.name), automatic=page.name == "getting-started.md")
    if page.name == "llm.md":
        assert scope["model"].peft_config["default"].r >= 4
        assert Path("sums-model/model.safetensors").is_file()
    if page.name == "reports.md":
        assert all(Path(name).is_file() for name in ("comparison.html", "both.html"))
        assert len(list(Path().glob("runs/*/report.html"))) == len(list(Path("runs").iterdir()))
    if steps := {"llm-algorithms.md": 12, "llm-games.md": 4}.get(page.name):
        assert [member.steps[-1] for member in scope["pop"]] == [steps, steps]
    if any(re.search(r"agilerl train|agilerl.train\(", block) for _, block in blocks(page)):
        own = {"encoder_cls": scope["Gated"]} if page.name == "networks.md" else {}
        assert any(agilerl.load(path, **own) for path in Path().glob("runs/*/best"))


@pytest.mark.parametrize("name", ["grpo", "dpo", "sft", "multiturn"])
def test_a_language_example_runs(name, monkeypatch, capsys):
    language.saved_model(REAL_MODEL)
    monkeypatch.syspath_prepend(ROOT / "examples/llm")
    monkeypatch.setattr(sys, "argv", [name])
    with tiny_budget():
        runpy.run_path(str(ROOT / f"examples/llm/{name}.py"), run_name="__main__")
    assert "standard error" in capsys.readouterr().out


@pytest.mark.slow
def test_the_calculator_example_runs(monkeypatch, capsys):
    words = chats.tokenizer("text only")
    chats.model(words).save_pretrained(REAL_MODEL)
    words.save_pretrained(REAL_MODEL)
    monkeypatch.syspath_prepend(ROOT / "examples/llm")
    monkeypatch.setattr(sys, "argv", ["calculator"])
    with tiny_budget():
        runpy.run_path(str(ROOT / "examples/llm/calculator.py"), run_name="__main__")
    assert "under transformers" in capsys.readouterr().out


@pytest.mark.parametrize("name", [entry.name for _, entry in registry().entries("algorithm")])
def test_the_manual_lists_the_declared_hyperparameters(name):
    """An algorithm's row in the overview links to the pages that have the rest of them."""
    overview = (ROOT / "docs/algorithms.md").read_text(encoding="utf-8")
    row = next(r for r in overview.splitlines() if re.match(rf"\|[^|]*\b{name}\b", r))
    pages = re.findall(r"\]\(([^)#]+)", row)
    text = overview + "".join((ROOT / "docs" / page).read_text(encoding="utf-8") for page in pages)
    shown = {tuple(line.split()) for line in text.splitlines()}
    declared = listings.hyperparameters(name).splitlines()
    missing = [line for line in declared if tuple(line.split()) not in shown]
    assert not missing, "\n".join([f"Add these rows to one of {pages}:", *missing])


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(page):
    text = page.read_text(encoding="utf-8")
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / (path or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_leads_to_every_page():
    links = re.findall(r"\]\(([^)#]+)", PAGES[0].read_text(encoding="utf-8"))
    assert {ROOT / link for link in links} >= set(PAGES[1:])
