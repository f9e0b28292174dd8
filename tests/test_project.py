"""What the project promises beyond its code: its public names, its examples and its manual."""

import ast
import importlib
import inspect
import os
import pkgutil
import re
import shlex
import tomllib
from pathlib import Path

import click
import pytest

import agilerl
from agilerl.cli import _listings, _main
from agilerl.cli._commands import command
from agilerl.plugins._registry import registry
from agilerl.training._api import Evaluation
from agilerl.training._run import Run
from support import ROOT, SMALL_RUN, python

SNAPSHOT = Path(__file__).with_name("public_api.txt")
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def signature(function):
    """Without annotations, whose spelling depends on the versions of other libraries."""
    parameters = inspect.signature(function).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    return re.sub(r"<[^<>]*>", "...", str(inspect.Signature(bare)))


def describe(path, value):
    if inspect.isfunction(value):
        yield f"{path}{signature(value)}"
    elif inspect.isclass(value):
        own = inspect.isfunction(value.__init__) and not getattr(value, "_is_protocol", False)
        yield f"{path}{signature(value.__init__) if own else ''}"
        ours = [base for base in value.__mro__ if base.__module__.startswith("agilerl")]
        for name in sorted({name for base in ours for name in vars(base) if name[0] != "_"}):
            member = getattr(value, name)
            yield f"{path}.{name}{signature(member) if inspect.isroutine(member) else ''}"
    else:
        yield path


def public_values():
    modules = [found.name for found in pkgutil.walk_packages(agilerl.__path__, "agilerl.")]
    added = [entry.name for _, entry in registry().entries("import_path")]
    for name in ["agilerl", *(name for name in modules if "._" not in name), *added]:
        found = pkgutil.resolve_name(name)
        if inspect.ismodule(found):
            yield from ((f"{name}.{a}", getattr(found, a)) for a in getattr(found, "__all__", []))
        else:
            yield name, found


def public_api():
    homes = {}
    for path, value in public_values():
        if inspect.isclass(value) and homes.setdefault(value, path) != path:
            yield f"{path} is {homes[value]}"
        else:
            yield from describe(path, value)
    yield from (line for kind in (Run, Evaluation) for line in describe(kind.__name__, kind))
    for name, subcommand in command.commands.items():
        parameters = subcommand.get_params(click.Context(subcommand, help_option_names=[]))
        yield " ".join(["agilerl", name, *(parameter.opts[0] for parameter in parameters)])


def test_the_public_api_is_the_recorded_one():
    """After adding to it on purpose, run with UPDATE_PUBLIC_API=1. Nothing may be taken away."""
    current = list(public_api())
    if os.environ.get("UPDATE_PUBLIC_API"):
        SNAPSHOT.write_text("\n".join(current) + "\n")
    assert current == SNAPSHOT.read_text().splitlines()


def test_plugins_import_only_public_names_of_the_core():
    files = set(ROOT.glob("packages/*/src/**/*.py")) - set(ROOT.glob("packages/*-core/**/*.py"))
    files |= set(ROOT.glob("examples/plugin/src/**/*.py"))
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_bytes()))]
    used = {
        (node.module, alias.name)
        for node in nodes
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "agilerl"
        for alias in node.names
    }
    assert used
    for module, name in used:
        assert "._" not in module and name in importlib.import_module(module).__all__


def test_all_distributions_have_one_local_version():
    """An index refuses local versions, so no stranger's package can satisfy the pins."""
    files = [ROOT / "pyproject.toml", *ROOT.glob("packages/*/pyproject.toml")]
    (version,) = {tomllib.loads(file.read_text())["project"]["version"] for file in files}
    assert "+" in version


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_an_example_runs_under_spawn(script):
    code = (
        "import multiprocessing, runpy; multiprocessing.set_start_method('spawn');"
        f"runpy.run_path({str(script)!r}, run_name='__main__')"
    )
    assert python("-c", code, 80).stdout


@pytest.fixture
def tiny_budget(monkeypatch):
    train, resume = agilerl.train, agilerl.resume

    def short_train(*arguments, settings=None, **options):
        small = {} if options.get("label") else SMALL_RUN | {"training.eval_steps": 10}
        settings = small | (settings or {})
        return train(*arguments, **options | {"steps": 160}, settings=settings)

    monkeypatch.setattr(agilerl, "train", short_train)
    monkeypatch.setattr(agilerl, "resume", lambda *a, **k: resume(*a, **k | {"steps": 320}))
    Path("examples").symlink_to(ROOT / "examples")


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/training.md",
        "docs/multi-agent.md",
        "docs/self-play.md",
        "docs/bandits.md",
    ],
)
def test_the_manuals_examples_run(page, tiny_budget):
    pytest.importorskip("Box2D")
    blocks = re.findall(r"```(\w+)\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    scope = {}
    for language, block in blocks:
        if language == "python":
            exec(block, scope)
        for line in re.findall(r"(?:^|&& )agilerl (.*)", block, re.MULTILINE) * (language == "sh"):
            _main(shlex.split(line, comments=True))
    assert list(Path("runs").glob("*/best/agent.safetensors"))


@pytest.mark.parametrize("page", ["networks.md", "ppo.md", "environments.md"])
def test_a_pages_python_runs(page):
    text, scope = (ROOT / "docs" / page).read_text(encoding="utf-8"), {}
    blocks = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert blocks
    for block in blocks:
        exec(block, scope)


@pytest.mark.parametrize(
    ("name", "page"),
    [("DQN", "dqn"), ("RainbowDQN", "dqn"), ("CQN", "offline dqn"), ("PPO", "ppo")]
    + [(name, "continuous") for name in ("DDPG", "TD3", "SAC")]
    + [(name, "multi-agent continuous") for name in ("MADDPG", "MATD3")]
    + [(name, "multi-agent ppo") for name in ("IPPO", "MAPPO")]
    + [(name, "llm-algorithms") for name in ("GRPO", "LLMPPO", "LLMREINFORCE", "DPO", "SFT")]
    + [(name, "llm-offline llm-algorithms") for name in ("ILQL", "BC_LM")]
    + [(name, "bandits") for name in ("NeuralUCB", "NeuralTS")],
)
def test_the_manual_lists_the_declared_hyperparameters(name, page):
    text = "".join((ROOT / f"docs/{each}.md").read_text(encoding="utf-8") for each in page.split())
    rows = {tuple(line.split()) for line in _listings.hyperparameters(name).splitlines()}
    assert rows <= {tuple(line.split()) for line in text.splitlines()}


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
